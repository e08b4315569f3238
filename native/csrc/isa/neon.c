/* aarch64 with the int8 dot product. */
#include <arm_neon.h>

enum { LANES = 4, FLOAT_ROWS = 4, FLOAT_VECTORS = 4, INT8_ROWS = 4, INT8_VECTORS = 2 };
enum { PARTIAL_LIMIT = 0, BYTE_BIAS = 0 };

#include "../kernels/vector.h"

INLINE Words load_bytes(const uint8_t *p) { return (Words){p[0], p[1], p[2], p[3]}; }
INLINE Words load_shorts(const uint8_t *p) { return (Words)vmovl_u16(vreinterpret_u16_u8(vld1_u8(p))); }
INLINE Floats load_halves(const uint8_t *p) { return (Floats)vcvt_f32_f16(vreinterpret_f16_u8(vld1_u8(p))); }
INLINE void store_halves(uint16_t *p, Floats x) { vst1_u16(p, vreinterpret_u16_f16(vcvt_f16_f32((float32x4_t)x))); }
INLINE Ints nearest(Floats x) { return (Ints)vcvtnq_s32_f32((float32x4_t)x); }
INLINE Floats greater(Floats a, Floats b) { return (Floats)vmaxq_f32((float32x4_t)a, (float32x4_t)b); }
INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
    return (Floats)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b);
}
INLINE float reduce_max(Floats x) { return vmaxvq_f32((float32x4_t)x); }
INLINE float reduce_sum(Floats x) { return vaddvq_f32((float32x4_t)x); }

INLINE void store_bytes(int8_t *p, Ints x) {
    int16x4_t shorts = vmovn_s32((int32x4_t)x);
    *(Word *)p = vget_lane_u32(vreinterpret_u32_s8(vmovn_s16(vcombine_s16(shorts, shorts))), 0);
}

INLINE Words gather(const uint32_t *table, const uint32_t numbers[LANES]) {
    return (Words){table[numbers[0]], table[numbers[1]], table[numbers[2]], table[numbers[3]]};
}

INLINE Words look_up(const uint8_t table[16], Words indices) {
    return (Words)vqtbl1q_u8(vld1q_u8(table), (uint8x16_t)indices);
}

INLINE Ints dot_add(Ints partial, Words codes, Words values) {
    return (Ints)vdotq_s32((int32x4_t)partial, (int8x16_t)codes, (int8x16_t)values);
}

INLINE Ints dot_finish(Ints partial) { return partial; }

#define KERNELS neon_kernels
#include "../kernels/table.h"
