"""Tiny diffusion models, and a service without processes that shows each of their steps."""

from dataclasses import replace

import gguf
import torch
import transformers

from numoe.platform.memory import shared_memory
from numoe.step_proto import step_from_proto, step_to_proto
from numoe_orchestrator.engine.scheduler import Scheduler
from numoe_worker.executor.executor import Executor
from tests.numoe.models import test_gemma4
from tests.support import plans
from tests.support.tiny_gguf import _tensors, add_tokenizer
from tests.support.tiny_gguf_keys import add_settings
from tests.support.tiny_models import make_model
from tests.support.tiny_tokenizer import VOCABULARY, make_tokenizer

CANVAS = 40
MASK = VOCABULARY - 1

_NOT_SETTINGS = ("attention_k_eq_v", "hidden_size_per_layer_input", "enable_moe_block", "final_logit_softcapping")
_VISION = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "model_type": "gemma4_vision"}


def make_gemma(sharpness, branch_scale=1, **changes):
    """With a high `sharpness` it is sure of its tokens. With weak branches, it repeats them, and so settles."""
    text = {key: value for key, value in test_gemma4.SETTINGS.items() if key not in _NOT_SETTINGS}
    text["top_k_experts"] = text["num_experts"]  # Rounding changes no route then, which each step would magnify.
    config = transformers.DiffusionGemmaConfig(text_config=text | changes, vision_config=_VISION, canvas_length=CANVAS)
    model = transformers.DiffusionGemmaForBlockDiffusion(config)
    generator = torch.Generator().manual_seed(0)
    for name, tensor in model.state_dict().items():
        noise = torch.randn(tensor.shape, generator=generator)
        values = 1 + noise / 4 if noise.ndim < 2 else noise * noise.shape[-1] ** -0.5
        tensor.copy_(values / 2 if name.endswith(("q_norm.weight", "k_norm.weight")) else values)
    decoder = model.model.decoder
    decoder.norm.weight.data *= sharpness
    decoder.self_conditioning.down_proj.weight.data /= 8  # Stronger guesses would magnify rounding with each step.
    for layer in decoder.layers:
        layer.post_attention_layernorm.weight.data *= branch_scale
        layer.post_feedforward_layernorm.weight.data *= branch_scale
    return model.eval()


def save_gemma(folder, model):
    model.save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return folder


def write_gemma(path, model):
    """Its tensors are Gemma 4's, and a few more."""
    causal = test_gemma4.make_model(top_k_experts=model.config.text_config.top_k_experts)
    causal.model.load_state_dict(model.model.decoder.state_dict(), strict=False)
    conditioning = model.model.decoder.self_conditioning.state_dict()
    more = {f"self_cond_{name.replace('_proj', '')}": tensor for name, tensor in conditioning.items()}
    for number, layer in enumerate(model.model.encoder.language_model.layers):
        more[f"blk.{number}.enc_layer_output_scale.weight"] = layer.layer_scalar

    def add_more(out):
        out.add_uint32("diffusion.canvas_length", CANVAS)
        for name, tensor in more.items():
            out.add_tensor(name, tensor.numpy())

    return test_gemma4.write_gguf(path, causal, "diffusion-gemma", logit_limit=30.0, add_more=add_more)


def make_llada():
    return make_model("qwen3moe", norm_topk_prob=False, num_attention_heads=3, num_key_value_heads=1, head_dim=32)


def llada_logits(model, tokens):
    """This is the whole reference: Qwen3-MoE, where every token sees every other."""
    everything = torch.zeros(1, 1, len(tokens), len(tokens))
    with torch.no_grad():
        return model(torch.tensor([tokens]), attention_mask=everything).logits[0]


def write_llada(path, model):
    out = gguf.GGUFWriter(path, "llada-moe")
    add_settings(out, model, "llada-moe")
    add_tokenizer(out)
    out.add_mask_token_id(MASK)
    out.add_causal_attention(False)
    out.add_diffusion_shift_logits(False)
    for name, value in _tensors(model, "qwen3moe").items():
        out.add_tensor(name, value)
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()
    return path


def canvas_steps(model, sequence, quantize):
    """Runs the sequence to its end. Returns the rows and the result of each step that had a canvas."""
    plan = plans.planned(plans.machine([(1, 8)]), model, context=512).plan
    served = replace(plan.models[0], path=str(model.checkpoint.path), quantize=quantize)
    plan = replace(plan, models=(served,))
    scheduler = Scheduler(most_outputs=model.most_outputs)
    scheduler.start(plan.models)
    scheduler.add([sequence])
    steps = []
    with shared_memory() as descriptor:
        executor = Executor(plan, 0, descriptor)
        list(executor.load())
        while batch := scheduler.next_batch():
            step = step_from_proto(step_to_proto(replace(batch.to_step(), epoch=plan.epoch)))
            (results,) = executor.run(step)
            scheduler.record(batch, results, 0.01)
            scheduler.end(batch)
            if step.sequences[0].canvas:
                steps.append((step.sequences[0], results[0]))
    return steps
