import json

import pytest
from support.scoring import example, outcome, score

from slmgate.errors import ConfigError, DataError

READINGS = [
    # Spellings of a value.
    ("It costs $1,299.00.", 1299),
    ("Roughly 12 500 people came", 12500),
    ("12\u202f500", 12500),
    ("CHF 12'500", 12500),
    ("Rs. 1,25,000", 125000),
    ("Rs.46", 46),
    ("Das macht 1.240,50 Euro", 1240.5),
    (r"$\boxed{12{,}500}$", 12500),
    (r"\boxed{\$12,\!500}", 12500),
    ("about .25", 0.25),
    ("So...5", 5),
    ("2.5e-3", 0.0025),
    ("3 × 10^8 m/s", 3e8),
    (r"1.5 \times 10^{-2}", 0.015),
    ("2^10", 1024),
    ("He earns 1.2 million dollars", 1_200_000),
    ("a rise of 40%", 40),
    ("答案是42。", 42),
    ("４２", 42),
    ("007", 7),
    ("Twenty-one.", 21),
    ("The answer is twelve.", 12),
    # Signs.
    ("It fell to -$35", -35),
    ("It fell to $-35", -35),
    ("x = –8", -8),
    ("The answer is negative 8", -8),
    ("It is minus 8", -8),
    ("ten minus 8", 8),
    ("pages 10-15", 15),
    ("- 15 apples", 15),
    ("COVID-19", 19),
    ("(3+4)-2", 2),
    # Fractions.
    ("3/8", 0.375),
    ("2 1/2 hours", 2.5),
    ("2 and 1/2 hours", 2.5),
    ("2½ cups", 2.5),
    ("-1 1/4", -1.25),
    ("11/4", 2.75),
    (r"\boxed{\dfrac{3}{4}}", 0.75),
    (r"-\frac{1}{2}", -0.5),
    (r"1\frac{1}{2}", 1.5),
    # Digits that are part of something else.
    ("The area is 24 cm^2", 24),
    ("The area is 24 m²", 24),
    (r"\boxed{24 \text{ cm}^{2}}", 24),
    ("5 tons of CO2", 5),
    ("She has 3 100-dollar bills", 100),
    ("3x4=12", 12),
    ("The angle is 90^\\circ", 90),
    # A stated answer outranks later numbers.
    ("The answer is 18, since 9 eggs sell for 2 each.", 18),
    ("The answer is: **$18** (9 x 2)", 18),
    ("**Answer:** 18\n\nWe used 3 steps.", 18),
    ("Answer: 18 dollars a day. That took 3 steps.", 18),
    ("### Final Answer\n\n18\n\nVerified in 2 ways.", 18),
    ("The final answer is approximately 18.5 after 2 years.", 18.5),
    ("Final answer: she makes **$18** every 2 days.", 18),
    ("Final Answer: She makes 18 dollars. That is 2 each.", 18),
    ("The answer to the question is 18 in all 3 cases.", 18),
    ("The answer is 9 * 2 = 18 dollars over 3 days.", 18),
    ("The answer is 9 eggs + 9 eggs = 18 eggs", 18),
    ("The answer is 18 = 9 * 2", 18),
    ("The answer is 18 when x = 3.", 18),
    ("The answer is x = 18, not 17.", 18),
    ("Answer: She makes $18.\nExplanation: 9 eggs at 2 each", 18),
    ("The answer is that she makes $18.50. Check: 37 / 2", 18.5),
    ("<answer>18</answer> 2 checks passed", 18),
    ('{"answer": 18, "steps": 3}', 18),
    ("#### 18\n3 steps in all", 18),
    (r"\boxed{x = 18} in 2 steps", 18),
    (r"So \boxed{18}. A common wrong answer is 16.", 18),
    ("Final answer: 18. If the answer is 20, you forgot 2.", 18),
    ("The answer is 16. Wait, I forgot two. The answer is 18.", 18),
    (r"\boxed{16}. Oops, that was a mistake: the answer is 18, for 2 reasons.", 18),
    ("The answer is 16. Sorry, it should be 18, with 2 more.", 18),
    ("The answer is 18. Wait, let me check: 18 / 2 = 9. Good.", 18),
    ("The answer is 0.5 or 1/2", 0.5),
    ("The answer is 90 minutes or 1.5 hours", 90),
    ("The answer is 18 - she sold them all.", 18),
    # What only looks like one.
    ("#### 1. Count the eggs\nThere are 16.\n#### 2. Sell them\nShe gets 18", 18),
    ("Answer: 16 eggs are laid each day. She eats 7, and sells the rest for 18.", 18),
    ("Answer: 16 - 7 = 9 eggs. At 2 each she gets 18.", 18),
    ("Answer:\n1. She has 9 eggs.\n2. She gets 18", 18),
    ("Let us compute the final answer:\n16 - 7 = 9\n9 * 2 = 18", 18),
    ("To get the final answer: double 9.\nThat gives 18", 18),
    ("The answer is not 16. It is 18.", 18),
    ("A: 5\nB: 13\nTogether 18", 18),
    ("It went from 12 to 18", 18),
    # The model asks itself another question.
    ("She gets 18.\n\nQ: Tom has 4 hats.\nA: 4", 18),
    ("The answer is 18.\n\n**Question 2:** What is 1 + 1?\nThe answer is 2.", 18),
    ("Question: What is 9 * 2?\nAnswer: 18\nQuestion: And 3 * 3?\nAnswer: 9", 18),
    ("Sure.\nQuestion: What is 9 * 2?\nAnswer: 18", 18),
    # No single number.
    ("No one can tell.", None),
    ("The answer is 5 or 6.", None),
    ("It takes 5 or 6 days", None),
    ("The answer is 5 days or maybe 6 days", None),
    ("The answer is 5 to 6", None),
    ("The answer is 5-6", None),
    ("The answer is between 5 and 6", None),
    ("We had 6. Final answer: it cannot be determined.", None),
    (r"We had 6, so \boxed{\text{no solution}}", None),
    (r"\boxed{2\sqrt{3}}", None),
    (r"\boxed{\sqrt{3}}", None),
    (r"\boxed{\frac{\pi}{2}}", None),
    ("The answer is 4π", None),
    ("She arrives at 3:30", None),
    ("on 12/25/2020", None),
    ("version 1.2.3", None),
    ("1/0", None),
    ("9" * 5000, None),
    ("1e999999999", None),
]


@pytest.mark.parametrize(("text", "value"), READINGS, ids=lambda value: str(value)[:40])
def test_reads_the_number_that_a_person_would(text, value):
    assert outcome("number", 0, text).extracted == value


@pytest.mark.parametrize("gold", [1250, 1250.0, "1250", "1,250", "$1,250.00", "Half of 2500.\n#### 1,250", "1250 kg"])
def test_gold_is_a_value(gold):
    assert (score("number", gold, "1250"), score("number", gold, "125")) == (1, 0)


@pytest.mark.parametrize("gold", [None, "", "many", "3 or 4", "3k", True, [3], "#### "])
def test_gold_that_is_no_number_names_its_example(gold):
    with pytest.raises(DataError, match="set, example 'e-1'"):
        score("number", gold, "3")


def test_values_are_exact_beyond_floats():
    assert score("number", "9007199254740993", "9007199254740992") == 0
    assert score("number", 0.3, "3/10") == 1


def test_tolerances():
    assert [score({"type": "number", "tolerance": 0.01}, "1/3", text) for text in ("0.33", "0.32")] == [1, 0]
    assert [score({"type": "number", "relative_tolerance": 0.1}, 200, text) for text in ("220", "221")] == [1, 0]


def test_the_locale_settles_what_is_ambiguous():
    assert score("number", 1240, "1.240") == 0
    assert score({"type": "number", "locale": "de"}, 1240, "1.240") == 1
    with pytest.raises(ConfigError, match="unknown locale 'xx'"):
        score({"type": "number", "locale": "xx"}, 1, "1")


def test_a_magnitude_may_be_the_unit_that_was_asked_for():
    assert score("number", example(5, "How many million?"), "5 million") == 1
    assert score("number", example(5, "How many?"), "5 million") == 0


def test_extract_last_is_the_plain_rule():
    assert outcome({"type": "number", "extract": "last"}, 0, "#### 18\nQuestion: 3 or 4").extracted == 4


@pytest.mark.parametrize("extract", ["stated", "last"])
@pytest.mark.parametrize(("system", "right"), [("6b_finetuning", 286), ("6b_verification", 515)])
def test_agrees_with_every_gsm8k_label(shared, system, right, extract):
    folder = shared / "data" / "gsm8k"
    golds = [json.loads(line)["answer"] for line in (folder / "test.jsonl").read_text().splitlines()]
    rows = [json.loads(line) for line in (folder / "outputs" / f"{system}.jsonl").read_text().splitlines()]
    scorer = {"type": "number", "extract": extract}
    scores = [score(scorer, gold, row["output"]) for gold, row in zip(golds, rows, strict=True)]
    assert scores == [row["is_correct"] for row in rows]
    assert (len(scores), sum(scores)) == (1319, right)


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("$1.5B", 1_500_000_000),
        ("It costs €40k.", 40_000),
        ("USD 2.5m", 2_500_000),
        ("It is 5m", 5),
        ("RM51.30", 51.3),
        ("Rp51", 51),
        ("Somewhere from 12 to 18", None),
        ("It ranges from $12 to $18.", None),
        ("Between 12 and 18", None),
        ("The price rose from 12 to 18", 18),
    ],
)
def test_sums_of_money_and_ranges(text, value):
    assert outcome("number", 0, text).extracted == value


@pytest.mark.parametrize(
    ("gold", "given", "right"),
    [(1.5, "$1.5B", 0), (1.5e9, "$1.5bn", 1), (51.3, "RM51.30", 1), (51, "Rp51", 1), (7, "INV7", 0)],
)
def test_a_sum_of_money_in_a_field(gold, given, right):
    assert score({"type": "fields", "fields": {"n": "number"}}, {"n": gold}, f'{{"n": "{given}"}}') == right
