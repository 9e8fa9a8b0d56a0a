"""Small models with random weights, saved as Hugging Face saves them."""

import json

import gguf
import torch
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

CORPUS = ["One, two, three, four: the quick brown fox jumps over 1234 lazy dogs in the other town."] * 3
LLAMA3_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+"
    r"|\s+(?!\S)|\s+"
)
TEMPLATE = "{{ bos_token }}{% for m in messages %}[{{ m.role }}] {{ m.content }}{{ eos_token }}{% endfor %}"


def byte_level(split=LLAMA3_SPLIT):
    tokenizer = Tokenizer(models.BPE())
    steps = [
        pre_tokenizers.Split(Regex(split), "isolated"),
        pre_tokenizers.ByteLevel(False, use_regex=False),
    ]
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Sequence(steps), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=310, special_tokens=["<unk>", "<s>", "</s>"], initial_alphabet=alphabet
    )
    tokenizer.train_from_iterator(CORPUS, trainer)
    return tokenizer


def qwen():
    tokenizer = byte_level(LLAMA3_SPLIT.replace("{1,3}", ""))
    tokenizer.normalizer = normalizers.NFC()
    return tokenizer


def sentencepiece():
    vocabulary = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁abcdefghinorstuw"]
    merges = [("h", "e"), ("▁", "t"), ("▁t", "he"), ("e", "r"), ("o", "t"), ("▁", "o"), ("he", "r")]
    vocabulary += ["".join(pair) for pair in merges]
    tokenizer = Tokenizer(
        models.BPE({text: n for n, text in enumerate(vocabulary)}, merges, byte_fallback=True)
    )
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.add_special_tokens(vocabulary[:3])
    return tokenizer


def gemma4():
    """It has SentencePiece's marks and bytes, but no added space, and 320 tokens."""
    description = json.loads(sentencepiece().to_str())
    vocabulary = description["model"]["vocab"]
    for text in ["\n", *(f"<unused{n}>" for n in range(319 - len(vocabulary)))]:
        vocabulary[text] = len(vocabulary)
    tokenizer = Tokenizer.from_str(json.dumps(description))
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    )
    return tokenizer


def save_tokenizer(folder, tokenizer):
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    wrapped = PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>")
    wrapped.chat_template = TEMPLATE
    wrapped.save_pretrained(folder)
    return wrapped


def save(folder, tokenizer, family="llama", **config):
    """Returns the tokenizer. The weights are bfloat16 and sharded, and the vocabulary is padded."""
    wrapped = save_tokenizer(folder, tokenizer)
    torch.manual_seed(0)
    shape = {"hidden_size": 128, "intermediate_size": 160, "num_hidden_layers": 2, "num_attention_heads": 4}
    shape |= {"vocab_size": 320, "num_key_value_heads": 2, "head_dim": 64, "initializer_range": 0.1}
    settings = {key: value for key, value in (shape | config).items() if value is not None}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **settings))
    with torch.no_grad():  # or a norm or a bias in the wrong place would change nothing
        for parameter in model.parameters():
            if parameter.ndim == 1 and family != "llama":
                parameter += 0.2 * torch.randn_like(parameter)
    model.to(torch.bfloat16).save_pretrained(folder, max_shard_size="300KB")
    return wrapped


def rewrite(
    source, target, architecture="llama", settings=None, change_tensors=lambda _: None, extra=None, **options
):
    """A GGUF file again, with other metadata or tensors. `extra` has the value and type of each further key."""
    reader, writer = gguf.GGUFReader(source), gguf.GGUFWriter(target, architecture, **options)
    own = reader.fields["general.architecture"].contents()
    settings = {
        key if key.startswith("tokenizer.") else f"{architecture}.{key}": value
        for key, value in (settings or {}).items()
    }
    for field in reader.fields.values():
        if not field.name.startswith(("GGUF.", "general.architecture", *settings)):
            kinds = field.types[0], field.types[-1] if len(field.types) > 1 else None
            writer.add_key_value(field.name.replace(f"{own}.", f"{architecture}."), field.contents(), *kinds)
    for key, value in settings.items():
        adders = {
            list: writer.add_array,
            int: writer.add_uint32,
            bool: writer.add_bool,
            str: writer.add_string,
        }
        adders[type(value)](key, value)
    for key, (value, kind) in (extra or {}).items():
        writer.add_key_value(key, value, kind)
    change_tensors(tensors := {tensor.name: tensor.data for tensor in reader.tensors})
    for name, data in tensors.items():
        writer.add_tensor(name, data)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
