/* Turns the file's layout into panels: once while loading, or for every product if a matrix keeps that layout. */
#pragma once
#include "kernels/kernels.h"

/* Packs `depth` weights of up to NM_PANEL columns, `stride` bytes apart. The padding becomes zeros. */
void pack(NmType type, const uint8_t *in, size_t stride, int columns, int depth, uint8_t *out);

/* Replaces one column of a panel. */
void pack_column(NmType type, const uint8_t *in, int depth, int column, uint8_t *out);

/* These two take a panel that is in the file's layout. */
void pack_and_multiply(Multiply *multiply, const Panel *panel, const uint8_t *operand, Format format, int rows,
                       float *tile);
void pack_and_decode(const Kernels *kernels, const Panel *panel, int column, float scale, float *out);
