import pytest
from support.scoring import outcome, score

from slmgate.errors import DataError

READINGS = [
    *((text, "B") for text in ["B", "b", "B.", "(B)", "[B]", "b)", "**B**", "`B`", '"B"', "Ｂ", "B:", "Option B"]),
    ("B. Paris", "B"),
    ("(b) Paris", "B"),
    ("B - the second one", "B"),
    ("B) Vitamin C", "B"),
    ("B. A kind of fish", "B"),
    ("B because water expands", "B"),
    ("B\n\nA. is too cold and C. is too hot.", "B"),
    (r"\boxed{B}", "B"),
    (r"$\boxed{\text{(B)}}$", "B"),
    (r"The answer is \(\textbf{B}\).", "B"),
    ("<answer>B</answer>", "B"),
    ('{"answer": "B"}', "B"),
    ("**Answer:** B", "B"),
    ("**Answer**: (B) Paris", "B"),
    ("Answer:\n\nB", "B"),
    ("answer: b", "B"),
    ("A: B", "B"),
    ("答案是B。", "B"),
    ("The correct answer is option B.", "B"),
    ("The correct option is B, since A fails.", "B"),
    ("The answer is B, not A.", "B"),
    ("The answer is B, A is a trap.", "B"),
    ("The answer is B and I am sure.", "B"),
    ("I think B is correct.", "B"),
    ("I would choose B over C.", "B"),
    ("I'd go with (B).", "B"),
    ("Based on the text, B.", "B"),
    ("It's B.", "B"),
    ("It is not A, so B.", "B"),
    ("Option A is wrong. Option B fits.", "B"),
    ("A is incorrect. B is correct. C and D are wrong.", "B"),
    ("A. Rome\nB. Paris\nC. Oslo\n\nAnswer: B", "B"),
    ("A: Rome\nB: Paris\n\nAnswer: B", "B"),
    ("The answer is A. Wait, no. The answer is B.", "B"),
    ("The answer is A. Actually, it is B.", "B"),
    ("A. Oops, I misread. It is B.", "B"),
    ("Final answer: B. If the answer is C, the premise fails.", "B"),
    ("B\n\nQuestion: What next?\nAnswer: C", "B"),
    ("Answer: A careful reading gives option B.", "B"),
    ("The capital is Paris (B).", "B"),
    # The letter A, and the article.
    ("A", "A"),
    ("a", "A"),
    ("A.", "A"),
    ("A) Rome", "A"),
    ("A is correct.", "A"),
    ("Answer: A because it is warm", "A"),
    ("The answer is A as shown.", "A"),
    ("The answer is A given the data.", "A"),
    ("Answer: **A** Rome", "A"),
    ("A cat is a mammal.", None),
    ("A B-cell makes antibodies.", None),
    ("The answer is a matter of taste.", None),
    ("Answer: A good question!", None),
    ("I do not know.", None),
    ("Answer: I cannot say.", None),
    ("I'm unsure, e.g. it depends.", None),
    # Letters that choose nothing.
    ("Oranges hold vitamin C.", None),
    ("Carrots hold vitamins A, C and more.", None),
    ("It boils at 100 °C.", None),
    ("It is written in C++.", None),
    ("Washington, D.C.", None),
    ("The answer is not B.", None),
    ("B is wrong.", None),
    ("The answer is Berlin.", None),
    ("The answer is Z.", None),
    # More than one.
    ("A or B", None),
    ("A, B, C", None),
    ("B/C", None),
    ("The answer is (B) or (C).", None),
    ("The answer is either B or C", None),
    ("The answer is B, or maybe C.", None),
    ("Both A and B are correct.", None),
    ("B or C is correct", None),
    ("A. Rome\nB. Paris\nC. Oslo", None),
    ("A) Rome B) Paris C) Oslo", None),
    ("It could be B. It could be C.", None),
]


@pytest.mark.parametrize(("text", "letter"), READINGS)
def test_reads_the_letter_that_a_person_would(text, letter):
    assert outcome("choice", "A", text).extracted == letter


def test_says_why():
    failures = [outcome("choice", "(a)", text).failure for text in ("A", "B", "B or C", "Hm")]
    assert failures == [None, "wrong choice", "several choices", "no choice"]


def test_options_may_be_digits():
    assert score({"type": "choice", "choices": "1234"}, 3, "The answer is (3).") == 1


@pytest.mark.parametrize("gold", [2, "Paris", "AB", None])
def test_gold_must_be_one_of_the_choices(gold):
    with pytest.raises(DataError, match="example 'e-1'"):
        score("choice", gold, "B")
