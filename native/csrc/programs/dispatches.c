/* Encodes a GPU's dispatches, of which a token has too many for Python. */
#include "base.h"

void nm_encode_dispatches(const NmEncoder *encoder, void *pass, const NmDispatch *dispatches, int count) {
    for (const NmDispatch *each = dispatches; each < dispatches + count; each++) {
        if (each == dispatches || each->pipeline != each[-1].pipeline) encoder->set_pipeline(pass, each->pipeline);
        encoder->set_bind_group(pass, 0, each->bind_group, 0, NULL);
        encoder->dispatch(pass, each->workgroups[0], each->workgroups[1], each->workgroups[2]);
    }
}
