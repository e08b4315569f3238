/* The two instructions that describe an x86 CPU. They have a file of their own, so that tests can pose as another CPU.
 */
#pragma once
#include <stdint.h>

typedef struct {
    uint32_t eax, ebx, ecx, edx;
} CpuidLeaf;

CpuidLeaf read_cpuid(uint32_t leaf, uint32_t subleaf);
uint64_t read_xcr0(void);
