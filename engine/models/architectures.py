"""Sorts the architectures of the pinned llama.cpp by kind, so that a header alone tells whether a model loads.

A load does not rely on these lists to be right: it examines the model's graph, and checks its numbers.
"""

_TRANSFORMERS = """
    afmoe apertus arcee arctic baichuan bailingmoe bailingmoe2 beam bitnet bloom chameleon chatglm codeshell
    cohere2 cohere2moe command-r dbrx deci deepseek deepseek2 deepseek2-ocr domynedge dots1 ernie4_5
    ernie4_5-moe exaone exaone-moe exaone4 falcon flint gemma gemma2 gemma3 gemma3n gemma4 glm4 glm4moe
    gpt-oss gpt2 gptneox granite granite_swa granitemoe graniteswitch grovemoe hrm_text hunyuan-dense
    hunyuan-moe hunyuan_vl hy_v3 internlm2 jais jais2 k2-horizon kolibri1 laguna limite llama llama4
    maincoder maion-coder maple mellum mimo2 minicpm minicpm3 minimax-m2 mistral3 mistral4 moshi mpt
    muse-glimmer muse-spark nanbeige nemotron olmo olmo2 olmoe openelm orion paddleocr pangu-embedded phi2
    phi3 phimoe plamo plamo3 plm pockettts qwen qwen2 qwen2moe qwen2vl qwen3 qwen3moe qwen3tts qwen3vl
    qwen3vlmoe refact ricursive seed_oss sensenova_u1 smallthinker smollm3 spark2_5 stablelm starcoder
    starcoder2 step35 talkie xing4_0 xverse
    """
_HYBRIDS = """
    bailingmoe3 clover_moe falcon-h1 granitehybrid jamba kimi-k3 kimi-linear lfm2 lfm2moe lfm3 metis16
    minimax-01 nemotron_h nemotron_h_moe plamo2 qwen35 qwen35moe qwen3next zaya1 zonos3
    """
_REFUSED = {
    "a purely recurrent model, which has no KV cache to page": "arwkv7 mamba mamba2 rwkv6 rwkv6qwen2 rwkv7",
    "a diffusion model, which has no KV cache to page": "dream llada llada-moe rnd1",
    "an encoder model, which has no KV cache to page": """
        bert eurobert gemma-embedding gemma-embedding2 jina-bert-v2 jina-bert-v3 llama-embed
        modern-bert neo-bert nomic-bert nomic-bert-moe t5 t5encoder
        """,
    "a draft head for another model, and does not run alone": "dflash eagle3 gemma4-assistant",
    "a decision model, and writes no text": "clef vllm-decision2",
    "a speech model, and writes no text": "kokoro tiny-voca wavtokenizer-dec",
    "a model whose attention cannot be paged": """
        cogvlm deepseek32 deepseek4 deepseek41 dots3note glm-dsa glm5-next grok hy_v4 inkling2 inkling2_loop
        kimi-k31 minimax-m3 mistral-large4 qwen4exp
        """,
}

HYBRIDS = frozenset(_HYBRIDS.split())
SERVED = HYBRIDS | frozenset(_TRANSFORMERS.split())
REFUSED = {name: reason for reason, names in _REFUSED.items() for name in names.split()}
