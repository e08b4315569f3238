/* GCC 12 declares only 8 of the 64 bytes that ldtilecfg reads, and drops the stores to the rest. So llama.cpp, built
 * with it, dies of SIGILL on a CPU with AMX. This folder goes on its include path to replace that macro. */
#include_next <amxtileintrin.h>
#define _tile_loadconfig(config) __asm__ volatile("ldtilecfg (%0)" ::"r"(config) : "memory")
