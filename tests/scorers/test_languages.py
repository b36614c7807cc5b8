"""Answers in other languages. The sentences are model-written."""

import json

import pytest
from support.scoring import example, outcome, score

NUMBERS = [
    "الإجابة هي ٤٢، أي 6 صناديق من 7.",
    "উত্তর হলো ৪২, অর্থাৎ 6 বাক্স।",
    "答案是 42，即6盒，每盒7个。",
    "答：42个。\n验算：6×7",
    "答案是四十二。",
    "Het antwoord is 42, dus 6 dozen van 7.",
    "La réponse finale est : 42 (6 boîtes de 7)",
    "Réponse : 42\n\nQuestion : Et 3 fois 3 ?\nRéponse : 9",
    "Das Ergebnis beträgt ungefähr 42, also 6 mal 7.",
    "उत्तर 42 है, यानी 6 डिब्बे।",
    "उत्तर: 42\n\nप्रश्न: 2 और 3?\nउत्तर: 5",
    "Jawabannya adalah 42, yaitu 6 kotak.",
    "La risposta è 42, cioè 6 scatole da 7.",
    "答えは42です。6箱に7個ずつ。",
    "答えは42です。\n\n質問：3たす5は？\n答えは8です。",
    "정답은 42입니다. 6상자에 7개씩.",
    "답: 42\n\n질문: 3 더하기 5는?\n답: 8",
    "پاسخ ۴۲ است، یعنی 6 جعبه.",
    "Odpowiedź to 42, czyli 6 pudełek po 7.",
    "A resposta é 42, ou seja, 6 caixas de 7.",
    "Ответ: 42, то есть 6 коробок по 7.",
    "Ответ — 42.\n\nВопрос: сколько будет 3 + 5?\nОтвет: 8",
    "La respuesta es 42, es decir, 6 cajas de 7.",
    "Respuesta: 42\n\nPregunta 2: ¿Y 3 más 5?\nRespuesta: 8",
    "คำตอบคือ 42 (6 กล่อง)",
    "Cevap 42, yani 6 kutu.",
    "Đáp án là 42, tức 6 hộp.",
    "La respuesta no es 41, es 42.",
]
MAGNITUDES = {
    "7万元": 70_000, "3.5万": 35_000, "3万5千円": 35_000, "1万2000": 12_000, "1万2": 12_000, "2亿": 2 * 10**8,
    "1億2000万円": 120_000_000, "7만 원": 70_000, "7만 5천 원": 75_000, "1억 2천만": 120_000_000, "5千克": 5,
    "3千米": 3, "5 लाख": 500_000, "2 crore": 20_000_000, "3 millones": 3_000_000, "2 mil millones": 2 * 10**9,
    "1,5 Millionen": 1_500_000, "7 тысяч": 7000, "5 miles": 5, "٣٫٥": 3.5, "一万二千": 12_000, "2 triệu": 2_000_000,
}  # fmt: skip
CHOICES = [
    "الإجابة الصحيحة هي (ج)",
    "ج) باريس",
    "সঠিক উত্তর হলো গ",
    "A项错误，B项错误，故选C。",
    "正确答案为C，A和B都不对。",
    "C选项正确",
    "答案：C\n\n问题：下一题\n答案：A",
    "La bonne réponse est la C.",
    "Je choisis l'option C, pas A.",
    "Die richtige Antwort ist C. A ist falsch.",
    "सही उत्तर C है।",
    "Jawaban yang benar adalah C.",
    "La risposta corretta è la C.",
    "正解はCです。Aは誤りです。",
    "Cが正しい",
    "答えはウです。",
    "Cです",
    "정답은 C입니다.",
    "C가 정답입니다. A는 틀렸습니다.",
    "A resposta correta é a letra C.",
    "A alternativa C está correta.",
    "Правильный ответ: C",
    "Ответ: С.",
    "В этом случае ответ — C.",
    "La respuesta correcta es la opción C.",
    "คำตอบคือ ค",
    "Doğru cevap C seçeneğidir.",
    "Đáp án đúng là C.",
]


@pytest.mark.parametrize("text", NUMBERS)
def test_reads_the_stated_number(text):
    assert outcome("number", 0, text).extracted == 42


@pytest.mark.parametrize(("text", "value"), MAGNITUDES.items())
def test_reads_magnitudes(text, value):
    assert outcome("number", 0, text).extracted == value


def test_a_question_may_ask_in_ten_thousands():
    assert score("number", example(7, "一共多少万元？"), "答案是7万元") == 1
    assert score("number", example(7, "一共多少元？"), "答案是7万元") == 0


@pytest.mark.parametrize("text", CHOICES)
def test_reads_the_chosen_letter(text):
    assert outcome("choice", "A", text).extracted == "C"


def test_the_question_says_which_letter_a_cyrillic_v_is():
    assert score("choice", example("В", "Столица?\nА. Рим\nБ. Осло\nВ. Париж"), "Ответ: C") == 1
    assert score("choice", example("B", "Столица?\nA. Рим\nB. Осло\nC. Париж"), "Ответ: В") == 1


@pytest.mark.parametrize(("gold", "text"), [("दिल्ली", "दाल"), ("কলকাতা", "কলা"), ("சென்னை", "சனி")])
def test_vowel_marks_belong_to_their_word(gold, text):
    assert (score("f1", gold, text), score("f1", gold, gold)) == (0, 1)


def test_a_word_does_not_end_at_a_vowel_mark():
    assert score({"type": "check", "match": "word"}, "कम", "कमी") == 0


@pytest.mark.parametrize("scorer", ["exact", "f1", {"type": "check", "match": "word"}])
@pytest.mark.parametrize("gold", [51.0, "51.0"])
def test_a_whole_number_saved_as_a_float_is_that_number(scorer, gold):
    assert [score(scorer, gold, text) for text in ("51", "51.0", "510", "51.5")] == [1, 1, 0, 0]


@pytest.mark.parametrize("name", ["answers.jsonl", "answers-languages-and-formats.jsonl"])
def test_every_shared_case_gets_its_score(shared, name):
    for row in map(json.loads, (shared / "cases" / name).read_text().splitlines()):
        case = example(row["expected"], row["input"], tools=row.get("tools"))
        assert score(row["scorer"], case, row["output"]) == row["score"], row["id"]
