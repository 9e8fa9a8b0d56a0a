"""LoRA files with random weights, as PEFT saves them and as llama.cpp reads them."""

import gguf
import torch
from peft import LoraConfig, get_peft_model

from tests.reference import Reference

# The matrices of attention, recurrent and dense layers. PEFT refuses the `out_proj` of a Mamba layer.
DENSE = r".*(\.([qkvo]|in|up|down)_proj|(attn|conv)\.out_proj|in_proj_(qkv|[zab])|\.w[123]|mlp\.(in|out)put_linear)"


def save_peft(base, folder, seed=0, size=0.1, **config):
    """`base` is a model's folder or name. Returns a reference that computes with the LoRA."""
    reference = Reference(base)
    torch.manual_seed(seed)
    settings = {"r": 4, "lora_alpha": 6, "target_modules": "all-linear"} | config
    wrapped = get_peft_model(reference.model, LoraConfig(**settings)).eval()
    with torch.no_grad():
        for name, parameter in wrapped.named_parameters():
            if "lora_B" in name:
                parameter.normal_(0, size)
    wrapped.save_pretrained(folder, save_embedding_layers=False)
    return reference


def save_gguf(path, tensors, alpha=None, architecture="llama"):
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    if alpha:
        writer.add_float32("adapter.lora.alpha", alpha)
    for name, data in tensors.items():
        writer.add_tensor(name, data)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
