"""The example inferlets, and under sdk/ the package that they import."""

GALLERY = {
    "Basics": ["completion", "chat", "assistant", "decode_loop", "messaging"],
    "Search": [
        "best_of_n",
        "best_opening",
        "self_consistency",
        "beam_search",
        "score_candidates",
        "prefix_tree",
        "tree_of_thought",
        "graph_of_thought",
        "skeleton_of_thought",
        "recursion_of_thought",
    ],
    "Sampling": ["json_schema", "grammar", "watermark", "guidance", "contrastive"],
    "Inside the model": [
        "steering",
        "sae_steering",
        "activation_patching",
        "linear_probe",
        "soft_thinking",
        "dola",
    ],
    "Speed": ["prefix_cache", "ngram_speculation", "draft_model", "jacobi"],
    "Attention": [
        "sliding_window",
        "attention_sink",
        "hierarchical_mask",
        "heavy_hitters",
    ],
    "Agents": ["react", "codeact", "swarm", "tool_agent"],
    "Training": ["evolution"],
}

# These examples cannot run without some features, which are named as `Model.supports` takes them.
NEEDS = {
    "steering": ["layers"],
    "sae_steering": ["layers"],
    "activation_patching": ["layers", "attention"],
    "linear_probe": ["layers"],
    "soft_thinking": ["embeddings"],
    "dola": ["layers"],
    "sliding_window": ["masks", "positions", "splicing"],
    "attention_sink": ["masks"],
    "hierarchical_mask": ["masks"],
    "heavy_hitters": ["attention", "masks"],
    "evolution": ["adapters"],
}
