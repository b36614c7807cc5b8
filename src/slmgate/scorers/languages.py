"""The words with which answers are given, in each language that `number` and `choice` read.

To add a language, add a row. Each cell lists lower-case phrases between bars. An answer's language is never guessed:
all rows apply at once. English sentences have further rules in the scorers themselves.
"""

import re
from typing import NamedTuple


class Language(NamedTuple):
    """The comment on each column gives its sense in English."""

    answer: str  # "answer"
    final: str  # "final" or "correct", before or after that noun
    equals: str  # "is", between that noun and the answer
    about: str  # "about", before a number
    question: str  # "Question", as the label of a new one
    option: str  # "option", before or after a letter
    picks: str  # "I choose", before a letter
    is_right: str  # "is correct", after a letter
    is_not: str  # "is not", before an answer
    is_wrong: str  # "is wrong", after an answer
    either: str  # "or"
    both: str  # "and"
    magnitudes: dict[str, int] = {}
    letters: str = ""  # The labels of options, in the order of A, B, C.


_K, _M, _B = 10**3, 10**6, 10**9

# fmt: off
LANGUAGES = {
    "Arabic": Language(
        "الإجابة|الاجابة|الجواب|الناتج", "الصحيحة|الصحيح|النهائية|النهائي", "هي|هو", "حوالي", "السؤال|سؤال",
        "الخيار", "أختار", "صحيح|هو الصحيح|هي الصحيحة|هي الإجابة|هو الجواب", "ليس|ليست", "خاطئ|خاطئة|خطأ|غير صحيح",
        "أو|او", "و", {"ألف|آلاف": _K, "مليون|ملايين": _M, "مليار": _B}, "أبجده"),
    "Bengali": Language(
        "উত্তর", "সঠিক|চূড়ান্ত", "হলো|হল|হবে|হচ্ছে", "প্রায়", "প্রশ্ন",
        "বিকল্প", "", "সঠিক", "", "নয়|ভুল|সঠিক নয়",
        "বা|অথবা", "এবং", {"হাজার": _K, "লাখ|লক্ষ": 10**5, "কোটি": 10**7}, "কখগঘঙ"),
    "Chinese": Language(
        "答案|答", "正确|正確|最终|最終", "是|为|為|就是|应该是|應該是|应为|应是|选|選", "约|約|大约|大約",
        "问题|問題|问|問|题目|題目|用户", "选项|選項|项|項", "选|選|选择|選擇",
        "正确|正確|是正确|是正確|是对的|符合题意", "不是|不为|不為|不等于|不等於|并非|不选|不選|不可能是|排除",
        "错误|錯誤|错|錯|不正确|不正確|不对|不對|不符合|是错|是錯|是不正确",
        "或|或者|或是|还是|還是", "和|与|與"),
    "Dutch": Language(
        "antwoord|eindantwoord", "juiste|correcte|goede", "is|luidt", "ongeveer", "vraag",
        "optie", "ik kies", "is juist|is correct", "niet", "is fout|is onjuist|is niet",
        "", "en", {"duizend": _K, "miljoen": _M, "miljard": _B}),
    "English": Language(
        "", "", "", "about|approximately|around|roughly|exactly", "question|Q|problem|user|human",
        "option|choice|letter", "", "",
        "not|never|cannot be|can't be|can’t be|not be|isn't|isn’t|wasn't|wasn’t|not equal|not equal to|neither|nor"
        "|anything but|no longer",
        "is wrong|is incorrect|is false|is not correct|is not right|is not the|isn't correct|isn't right|isn't the"
        "|would be wrong",
        "or", "and", {"thousand": _K, "lakh|lakhs": 10**5, "million": _M, "crore|crores": 10**7, "billion": _B,
                      "trillion": 10**12}),
    "French": Language(
        "réponse", "bonne|correcte|finale|exacte", "est|serait|est donc", "environ", "question|problème",
        "option|lettre|choix|proposition", "je choisis|c'est|c’est",
        "est correcte|est correct|est la bonne|est juste", "pas", "est fausse|est faux|est incorrect|est incorrecte"
        "|n'est pas|n’est pas",
        "ou", "et", {"mille": _K, "millions": _M, "milliard|milliards": _B}),
    "German": Language(
        "antwort|lösung|ergebnis|endergebnis", "richtige|korrekte|endgültige", "ist|lautet|beträgt|wäre",
        "etwa|ungefähr|rund", "frage|aufgabe", "option|buchstabe", "ich wähle|richtig ist",
        "ist richtig|ist korrekt|ist die richtige", "nicht", "ist falsch|ist nicht",
        "oder", "und", {"tausend": _K, "million|millionen|mio": _M, "milliarde|milliarden|mrd": _B}),
    "Hindi": Language(
        "उत्तर|जवाब", "सही|अंतिम", "है|होगा", "लगभग", "प्रश्न|सवाल",
        "विकल्प", "", "सही है|सही उत्तर", "", "नहीं|गलत|सही नहीं",
        "या|अथवा", "और", {"हज़ार|हजार": _K, "लाख": 10**5, "करोड़": 10**7, "अरब": _B}, "कखगघङ"),
    "Indonesian": Language(
        "jawaban|jawabannya|jawab", "yang benar|yang tepat|akhir|akhirnya", "adalah|ialah|yaitu", "sekitar",
        "pertanyaan|soal", "pilihan|opsi", "saya memilih|saya pilih", "benar|adalah jawaban", "bukan|bukanlah",
        "salah|tidak benar|tidak tepat",
        "atau", "dan", {"ribu": _K, "juta": _M, "miliar": _B}),
    "Italian": Language(
        "risposta", "corretta|giusta|esatta|finale", "è|sarebbe", "circa", "domanda",
        "opzione|lettera", "scelgo", "è corretta|è giusta|è la risposta", "non è", "è sbagliata|è errata|non è",
        "o|oppure", "e", {"mila": _K, "milione|milioni": _M, "miliardo|miliardi": _B}),
    "Japanese": Language(
        "答え|正解|解答|回答|正答", "最終的な|最終|正しい", "は", "約|およそ", "質問|問題|問|ユーザー",
        "選択肢", "正しいのは", "が正解|が正しい|を選び|を選択", "",
        "ではありません|ではない|ではなく|じゃない|は誤り|は間違|は不正解|は正しくな|は正しくあり",
        "か|または|あるいは|もしくは", "と", {}, "アイウエオ"),
    "Korean": Language(
        "정답|답변|답", "최종|올바른", "은|는", "약", "질문|문제|사용자",
        "선택지|보기|번", "", "가 정답|이 정답|가 맞|이 맞|를 선택|을 선택", "",
        "가 아니|이 아니|가 아닙|이 아닙|는 아니|은 아니|는 아닙|은 아닙|는 틀|은 틀|는 오답|은 오답",
        "또는|혹은|나|이나|아니면", "와|과"),
    "Persian": Language(
        "پاسخ|جواب", "صحیح|درست|نهایی", "برابر است با", "حدود", "سوال|سؤال|پرسش",
        "گزینه", "", "صحیح است|درست است", "", "نیست|غلط|نادرست",
        "یا", "و", {"هزار": _K, "میلیون": _M, "میلیارد": _B}),
    "Polish": Language(
        "odpowiedź|odpowiedzią", "poprawna|prawidłowa|poprawną|ostateczna", "to|jest|brzmi", "około", "pytanie",
        "opcja", "wybieram", "jest poprawna|jest prawidłowa", "nie|nie jest", "jest błędna|nie jest",
        "lub|albo", "oraz", {"tysiące|tysięcy": _K, "milion|miliony|milionów|mln": _M}),
    "Portuguese": Language(
        "resposta", "correta|certa|final", "é|seria", "aproximadamente|cerca de", "pergunta|questão",
        "opção|alternativa|letra", "escolho", "está correta|é a correta|é correta|é a resposta", "não é|não",
        "está errada|está incorreta|é incorreta|não é",
        "ou", "e", {"mil": _K, "milhão|milhões": _M, "bilhão|bilhões": _B}),
    "Russian": Language(
        "ответ", "правильный|верный|окончательный|итоговый", "это|равен|будет|—|–|— это", "примерно|около",
        "вопрос|задача", "вариант|буква", "выбираю", "верен|верный|правильный|является правильным", "не",
        "неверен|неверно|неверный|неправильный|не подходит|не является",
        "или|либо", "и", {"тысяча|тысячи|тысяч|тыс": _K, "миллион|миллиона|миллионов|млн": _M,
                          "миллиард|миллиарда|миллиардов|млрд": _B}, "АБВГД"),
    "Spanish": Language(
        "respuesta", "correcta|final", "es|sería", "aproximadamente|unos", "pregunta|problema",
        "opción|letra|inciso", "elijo", "es correcta|es la correcta|es la respuesta", "no es|no son",
        "es incorrecta|es falsa|no es",
        "o|u", "y", {"mil": _K, "millón|millones": _M, "mil millones": _B}),
    "Thai": Language(
        "คำตอบ|ตอบ", "ที่ถูกต้อง|สุดท้าย", "คือ", "ประมาณ", "คำถาม|โจทย์",
        "ข้อ|ตัวเลือก", "เลือก", "ถูกต้อง", "ไม่ใช่", "ผิด|ไม่ถูก",
        "หรือ", "และ", {"พัน": _K, "หมื่น": 10**4, "แสน": 10**5, "ล้าน": _M}, "กขคงจ"),
    "Turkish": Language(
        "cevap|yanıt", "doğru|nihai", "", "yaklaşık", "soru",
        "seçeneği|şıkkı|seçenek", "", "doğrudur|doğru", "", "değil|değildir|yanlış|yanlıştır",
        "veya|ya da", "ve", {"bin": _K, "milyon": _M, "milyar": _B}),
    "Vietnamese": Language(
        "đáp án|câu trả lời|đáp số|trả lời", "đúng|cuối cùng|chính xác", "là", "khoảng", "câu hỏi",
        "phương án|lựa chọn", "chọn", "đúng|là đáp án", "không phải|không phải là", "sai|không đúng",
        "hoặc|hay", "và", {"nghìn|ngàn": _K, "triệu": _M, "tỷ|tỉ": _B}),
}
# fmt: on

# Letters of the scripts that put a space between words, so that a phrase must not end inside a word.
_SPACED = r"[A-Za-zÀ-ɏЀ-ӿء-ۿऀ-ॣঀ-ৣḀ-ỿ]"
_IS_SPACED = re.compile(_SPACED)


def any_of(phrases: list[str]) -> str:
    """A pattern for whole phrases in any case. A word of one letter is lower-case, since a capital labels an option."""
    spaced, unspaced = [], []
    for phrase in sorted(set(phrases), key=lambda phrase: (-len(phrase), phrase)):
        if _IS_SPACED.match(phrase):
            spaced.append(re.escape(phrase) if len(phrase) > 1 else f"(?-i:{phrase})")
        else:
            unspaced.append(re.escape(phrase))
    # The bounds stand once, because a large set of characters is slow to compile.
    return "(?:" + "|".join([rf"(?<!{_SPACED})(?i:{'|'.join(spaced)})(?!{_SPACED})", *unspaced]) + ")"


def phrases_of(name: str) -> list[str]:
    """The phrases of one column, in every language."""
    return [phrase for row in LANGUAGES.values() for phrase in getattr(row, name).split("|") if phrase]


def column(name: str) -> str:
    """A pattern for the phrases of one column, in every language."""
    return any_of(phrases_of(name))


MAGNITUDES = {
    word: size for row in LANGUAGES.values() for words, size in row.magnitudes.items() for word in words.split("|")
}
