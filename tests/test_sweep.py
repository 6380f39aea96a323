from benchmarks.sweep import sweep

SLICE = [
    "bart",
    "bert",
    "gpt2",
    "llama",
    "mixtral",
    "qwen3_moe",
    "roberta",
    "t5",
    "vit",
    "wav2vec2",
]


def test_verdicts_match_real_weight_runs():
    tallies = sweep(SLICE)
    assert [name for name, tally in tallies.items() if not tally.left_out] == SLICE
    assert [
        problem for tally in tallies.values() for problem in tally.wrong + tally.undecided
    ] == []
    assert sum(tally.real["fault"] for tally in tallies.values()) > 30
