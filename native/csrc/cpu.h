/* Each architecture's file answers these and nm_isa_obstacle. */
#pragma once
#include "kernels/kernels.h"

const Kernels *kernels_of(NmIsa isa);

/* NULL where the instruction set has no matrix unit. */
const TileKernels *tile_kernels_of(NmIsa isa);

/* Gives back the matrix unit's registers, if this thread holds them. A thread that slept with them would keep its core
 * from resting, and other code may change their shape. */
void release_tiles(void);
