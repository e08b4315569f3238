/* Every kernel uses the tile registers in one shape, 16 rows of 64 bytes, so a thread configures them only once. */
#pragma once

enum { TILE_BYTES = 64 };

/* Does nothing if this thread has configured the tiles since it last released them. */
void configure_tiles(void);
