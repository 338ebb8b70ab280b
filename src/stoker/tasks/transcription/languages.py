"""The codes of Whisper's languages, and the names under which OpenAI's API reports them."""

_NAMES = """
    af:afrikaans, am:amharic, ar:arabic, as:assamese, az:azerbaijani, ba:bashkir, be:belarusian, bg:bulgarian,
    bn:bengali, bo:tibetan, br:breton, bs:bosnian, ca:catalan, cs:czech, cy:welsh, da:danish, de:german, el:greek,
    en:english, es:spanish, et:estonian, eu:basque, fa:persian, fi:finnish, fo:faroese, fr:french, gl:galician,
    gu:gujarati, ha:hausa, haw:hawaiian, he:hebrew, hi:hindi, hr:croatian, ht:haitian creole, hu:hungarian, hy:armenian,
    id:indonesian, is:icelandic, it:italian, ja:japanese, jw:javanese, ka:georgian, kk:kazakh, km:khmer, kn:kannada,
    ko:korean, la:latin, lb:luxembourgish, ln:lingala, lo:lao, lt:lithuanian, lv:latvian, mg:malagasy, mi:maori,
    mk:macedonian, ml:malayalam, mn:mongolian, mr:marathi, ms:malay, mt:maltese, my:myanmar, ne:nepali, nl:dutch,
    nn:nynorsk, no:norwegian, oc:occitan, pa:punjabi, pl:polish, ps:pashto, pt:portuguese, ro:romanian, ru:russian,
    sa:sanskrit, sd:sindhi, si:sinhala, sk:slovak, sl:slovenian, sn:shona, so:somali, sq:albanian, sr:serbian,
    su:sundanese, sv:swedish, sw:swahili, ta:tamil, te:telugu, tg:tajik, th:thai, tk:turkmen, tl:tagalog, tr:turkish,
    tt:tatar, uk:ukrainian, ur:urdu, uz:uzbek, vi:vietnamese, yi:yiddish, yo:yoruba, yue:cantonese, zh:chinese
"""
LANGUAGE_NAMES = {code: name for code, _, name in (entry.strip().partition(":") for entry in _NAMES.split(","))}
# Whisper's code for Javanese is not the standard's, and it has one code for Norwegian and one for Filipino and Tagalog.
_ALIASES = {"jv": "jw", "nb": "no", "fil": "tl"} | {name: code for code, name in LANGUAGE_NAMES.items()}
_ALIASES["auto"] = ""  # whisper.cpp's clients ask for detection in this way.


def language_code(given: str) -> str:
    """Takes a code, a tag such as pt-BR or an English name, in any case. An empty result asks for detection."""
    name = given.strip().lower().replace("_", "-").partition("-")[0]
    return _ALIASES.get(name, name)
