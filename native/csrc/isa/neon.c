/* aarch64 with the int8 dot product. */
#include <arm_neon.h>

enum { LANES = 4, FLOAT_ROWS = 4, FLOAT_VECTORS = 4, INT8_ROWS = 4, INT8_VECTORS = 2 };
enum { PARTIAL_LIMIT = 0, BYTE_BIAS = 0 };

#include "kernels/vector.h"

INLINE Words load_bytes(const uint8_t *address) { return (Words){address[0], address[1], address[2], address[3]}; }
INLINE Words load_shorts(const uint8_t *address) { return (Words)vmovl_u16(vreinterpret_u16_u8(vld1_u8(address))); }
INLINE Floats load_halves(const uint8_t *address) {
    return (Floats)vcvt_f32_f16(vreinterpret_f16_u8(vld1_u8(address)));
}
INLINE void store_halves(uint16_t *address, Floats lanes) {
    vst1_u16(address, vreinterpret_u16_f16(vcvt_f16_f32((float32x4_t)lanes)));
}
INLINE Ints nearest(Floats lanes) { return (Ints)vcvtnq_s32_f32((float32x4_t)lanes); }
INLINE Floats greater(Floats left, Floats right) { return (Floats)vmaxq_f32((float32x4_t)left, (float32x4_t)right); }
INLINE Floats multiply_add(Floats left, Floats right, Floats addend) {
    return (Floats)vfmaq_f32((float32x4_t)addend, (float32x4_t)left, (float32x4_t)right);
}
INLINE float reduce_max(Floats lanes) { return vmaxvq_f32((float32x4_t)lanes); }
INLINE float reduce_sum(Floats lanes) { return vaddvq_f32((float32x4_t)lanes); }

INLINE void store_bytes(int8_t *address, Ints lanes) {
    int16x4_t shorts = vmovn_s32((int32x4_t)lanes);
    *(Word *)address = vget_lane_u32(vreinterpret_u32_s8(vmovn_s16(vcombine_s16(shorts, shorts))), 0);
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
#include "kernels/table.h"
