from tests.product.processes import python
from tests.support import needs


def test_the_sentence_about_batteries_answers_the_question_about_laptops():
    for name in ("onnx/model.onnx", "tokenizer.json"):
        needs.hub_file("Xenova/all-MiniLM-L6-v2", name)
    done = python(needs.ROOT / "examples/semantic_search.py")
    assert done.returncode == 0, done.stderr
    ranked = [line.split(maxsplit=1) for line in done.stdout.splitlines() if line.endswith(".")]
    ranked = [(float(score), text) for score, text in ranked if score[-1].isdigit()]
    assert len(ranked) == 5
    assert ranked == sorted(ranked, key=lambda pair: -pair[0])
    assert "battery" in ranked[0][1]
