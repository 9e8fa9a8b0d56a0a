"""The example inferlets, and under sdk/ the package that they import."""

GALLERY = {
    "Basics": ["completion", "chat", "decode_loop", "messaging"],
    "Search": [
        "best_of_n",
        "beam_search",
        "score_candidates",
        "prefix_tree",
        "tree_of_thought",
        "graph_of_thought",
        "skeleton_of_thought",
        "recursion_of_thought",
    ],
    "Sampling": ["json_schema", "grammar", "watermark"],
    "Speed": ["prefix_cache", "ngram_speculation", "draft_model", "jacobi"],
    "Attention": ["sliding_window", "attention_sink", "hierarchical_mask"],
    "Agents": ["react", "codeact", "swarm"],
    "Training": ["evolution"],
}
