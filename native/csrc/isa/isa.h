/* The kernels of each instruction set. Ask nm_isa_obstacle before using them. */
#pragma once
#include "kernels/kernels.h"

const Kernels *kernels_of(NmIsa isa);

/* Returns NULL if the instruction set has no matrix unit. */
const TileKernels *tile_kernels_of(NmIsa isa);
