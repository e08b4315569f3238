#include "x86_512_vnni.h"

#define KERNELS avx512_vnni_kernels
#include "../kernels/table.h"
