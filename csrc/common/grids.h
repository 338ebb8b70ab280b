// The codebooks of GGUF's IQ1, IQ2 and IQ3 formats, which ggml calls grids. An entry chooses one of a few magnitudes
// for each of four or eight consecutive weights.
#pragma once

namespace stoker {
namespace {

// Read as numbers whose digits are the magnitudes' ranks, with the first weight last, a grid's entries ascend. kGaps
// lists their differences, from -1 on. The letters a to z are 1 to 26, and a capital before one adds 26 times as much.
template <int Entries, int Values> struct GridShape {
    static constexpr int kEntries = Entries, kValues = Values, kMagnitudes = Values == 4 ? 8 : 3;
    static constexpr int kWords = Entries < 1024 ? 256 : 1024;  // of its table
    static constexpr bool kPaired = Entries > kWords;
    static constexpr uint32_t kPairShift = Values == 4 ? 4 : 2;
};

// A word has a nibble for each weight: the low nibbles for the first four, and the high nibbles for the rest. If there
// are more entries than words, the second half of the entries is in the same words, shifted by kPairShift.
template <class Grid> struct GridTable {
    uint32_t words[Grid::kWords] = {};

    constexpr GridTable() {
        const char* gaps = Grid::kGaps;
        for (int entry = 0, number = -1; entry < Grid::kEntries; ++entry) {
            if (*gaps < 'a') number += 26 * (*gaps++ - 'A' + 1);
            number += *gaps++ - 'a' + 1;
            uint32_t word = 0;
            for (int i = 0, rest = number; rest; ++i, rest /= Grid::kMagnitudes) {
                word |= rest % Grid::kMagnitudes << (i % 4 * 8 + i / 4 * 4);
            }
            words[entry % Grid::kWords] |= word << entry / Grid::kWords * Grid::kPairShift;
        }
    }
};
template <class Grid> constexpr GridTable<Grid> kGridTable;

struct Iq1Grid : GridShape<2048, 8> {
    static constexpr const char* kGaps =
        "abbbbbcebdbefbbhebdbeebdbdafbbbaefdbdbdbbbagfbbhebdbeebdbeffedbbdbbccbbdbkbbhfffddaofffbaahbbhbddaabaabbbbbb"
        "bicbbbbaabndlbfbbbcadbffbdkbdbeebdbefdhebdbeebdbefbdeafhacfbdlbbbfebdbeebdbeffccebbbbeebdbjabdeafbfdbdbaclbb"
        "ecfbbbbbbbdbdfdaaaaaabbdhhbfbpbbheebdbbbdbhfbbhfdbeabacdecaabbbaabdbbfdbcabaabbacdbdbbaabbbbbbbbaaeaaaababba"
        "abbbaabbaabaabaabbfbaahaabbddbaabbbcaaacbabaafccbhdldhfbbbbdbbaabbbffbjnbbdbcgaabdbaabaaddhcabbddbiggbgbbbbb"
        "bddbffdcjbdbeebbbbeffccebdbeebbbbefbdfgadfbbbbaaheebffebbcebdbefdbffebbcebdbehbbfhaabdbbbfhfbdcclfffbdbdbacd"
        "bbjbcabbbbbbfebeffffeafebdhjbdbeebdbefbjebdbjbdbhcbdfjbdbfbbbfeebeaebdbjbdbefdbfebdbeebdbefdhldbbbbbbpdcddab"
        "bbdbaabbdbfbbbbaabaebbbbbdbbeaakfbbhfjbdddiejflcifbbbbaaeabbbbdbbbbeafcabdbbaabbddbbaabbabaaaacbaabdaabdbaab"
        "aebbbcceabbbbdbbbbcaababdbbdcddafbbhfcdegebdbdbbbffbbbffcacacabdbbdddbaaaabbbbacfbdbaadbbbppbbfbbddnjfbaabdb"
        "dbbdbdbdbaabfbhbfbcadbfbaabbaaaabdaabbbaabbaaaaaaaabbaabdbfbaabbddbdfbdbbhbdbbaabdbiebbcadiafbaaaaccbbbbaaba"
        "aabaaaaabaaaabbfbbbaabcbadbaaaabbaaaaababbaabbaaaaaaabaaaaaaaaaabaaaaabbacaaabaaaacbaabbaaabaacbababaaaaaaac"
        "caaaaaaaaaaaaabbacdbaaaabcdcbaaaeaabbdbdgebbbbaaaabbaagebbbbdfcabdbbaabffbaabbaaaaaaaabbaabccccbaaaafhcgdada"
        "bfbaccaaadbbbbgcbaabblhbbfhfdaabbbbbcmhfbbbdbfacbfcccabfacdecbfdbldbkadhaacmfdhoabacbdbbbbbbbbaabaabbhacbbaa"
        "aabbbdfbbbcabnaabbabaabcbaabgbabcabacbaaeefeeaabdbbbbaaabadbcbbddbaabcbcobffjbdbfffehebfdfbbbbacaadbaabbddca"
        "eefbacldambdbdbbdacggcbfdbdbjbdbeeabbbfebdbeebdbefbbbffbdbbbaaaebbfcebbfebdbeebdbkbdfebdbeebdbmdlbgcdbbdndlf"
        "dbdfbbacbdbaabaeaabbbbbbbbbhndbffbdaadcabdcefgdfbdbeebdbbcfbdfcbbdbeebdbeaebbhfbbbbbbdbbjjbfebdbeebdbefbbmbd"
        "beebdbefdaaffdbfbbhaefbbbffbbbbdbbbbbbbdeabaabdbhbfbbdbbbffbdfhbbbbbbhbfhbkcbbddbhdhbbaaaabaabhbfaabdfbdbbaa"
        "baabcccabbaabbaaaaaaaabbaabccbdaaaabaabbbbbbfdcbebfbacababfbeadacaahbbfjbffddbbacdaifdbfhbbbbbbbaabbdbbbbbba"
        "abdbacbbfbbdbdhiihbbbdbdlfbaambdbeebdbefbbbkbdbeebdbeccbbbaobccbbbbjebcbmdbagddbefdbfebdbeebdbqffbfcabbbcaaa"
        "fAbbbbbbhbdbfbaabfdbbaabdbbpfdcbchbccbaacblddabcbbdbdbjbdbkbbbkbdbeebdbehdccfhddbdbkembdbjbdbkbbmbdbeebdb";
};

struct Iq2XxsGrid : GridShape<256, 8> {
    static constexpr const char* kGaps =
        "abbbbbbfbdbbbffdbfbflhbfdnAdllbrAjzbfjbfbdljbflfbdlntbjxbrAdrfdbfldbfbvxxBdjBrbfjhrlfdnflrhjAvjAxfldltApAfAh"
        "nBpbfrAbzdBpAtArbfvphbAxhAvbCbbfrnAnAbtCrxlAvDvAzbffdbffhdjbfrrAbhdxhxhjAdflAjpvjBhCdbfrdAxApdjBdAfrfdfbAjfx"
        "zAtBrCbbxBvAlApjfAfBhBhBzfrxAdAnBdAdAjdChbAtEdHfbftAbAbllBlBtbfdnrAjAfAhvtrAlCdCjBvflfAtvAnBfAxtjCjFxArEpAhv"
        "AdBvCrJdAv";
};

struct Iq2XsGrid : GridShape<512, 8> {
    static constexpr const char* kGaps =
        "abbbbbbbbbbbbdbbbbbbbdbfbbbdbdbjbbbbbbbbbbfbbbdbffdbfrbbbdbfjbfdnhtbbbbbbbdbfbbbdbbdjbfrbbbdbfjbfjhAbbfndbAb"
        "xbbbbbbfdfbfflrhbbfrAbftrfArdjbbbbbbbdbfbbbdbfhbbfrbbbdbfjbfrlbnbbdrrAjbbbdbfjbdblfAbbfrBblvAvbfbpltvdAtBpAp"
        "bbbbbbbfjbfrrjbfrfpAftAhxdbfpbBbAbjAflpBhdfbjvtnBflxlAldbtbbbbbbbdbfbbbbbbfdfbfrbbbdbfjbfrdphbfbnbBbbbbdbdbj"
        "bfrlpbflfArjhvfAtbfrdhhAhjtfpAfBzbbbdbffdbfrAbbfdnbAzAdAxbbfjhrjrhfAvfAnAfvhlphAhAbjbDfxbfrlhltbCxnAdpnBxrdA"
        "rCjAzAxBlAhhAhbbbdbfhbbfrbvbbbbdrjfAlrAjbpfdbfbbnrptAdAttAlAbfpvjbvhCrAhfhjdbfrnpxtAbBvttdzffBlAlbArClAnAlBh"
        "AfAjbdbjhAtAtfAhdbdtAbrAjAnEnttjbdAvffBbbAtbAlp";
};

struct Iq2SGrid : GridShape<1024, 8> {
    static constexpr const char* kGaps =
        "abbbbbbbbbbbbdbbbbbbbdbbbbbbbdbfddbbbbbbbbdbfbbbdbbbbdbdbfbbfbfbbbdbfhbbbbbdndddhhbbbbbbbdbbbbbbbbbbbbbbbfbb"
        "bbdbdbfbbbbbbbbbdbdbbbbbbbdbfbbbdbfjbbbbdndbdbfjbfrbbbdbbbbddbbbbbbbbdbfdhnbbfbbbdhdbdbfjhrjbhdbjAhlbbbbbbbd"
        "bbdbbbdbbbbbbbdbbddbdbfbbbbbbbbbbbbdbbbbbbbdbfbbbdbpbdbdfbfdfbpbfrbbbdbbbbdbdbbbbbbbdbfbbbdbfjbbbbbbbdbfbbbd"
        "bfjbfrdbdbfjbfrzbbbbbdbdhbbbdbfjbxbbbdbfjbfpvjfrnAnbbbdbbbbddbbfbbhfhdnbbfbbfhbbfbfjbfrhldbdfxbpdbbbbdbdbfbb"
        "bdbfjbfrdbdbfjbfndAbbfrpAldfbpbfzrbbfBfvlAblbtbbbbbbbbbbbdbbbbbbbbbbbfbfdbdbfbbbdbbbbbbfbbbbbbbdbfbbbdbfjbfb"
        "bbffdbdbfjbxbbbbbbbbbbbbdbbbbbbbdbfbbbdbfjbbbbbbbdbfbbbdbfhbbfrbbbdbfjbfrvfbdbbbbdbfbbbdbflfrbbbdbfjbfrnnbfr"
        "BbbbbdbbbbbbbdbbbbbbbdbfbbbdbpbbbbbbbdbfbbbdbfjbfrdbdbfjbfpbAbbbbbbbbdbfbbbdbfjbfrbbbdbfjbfrAbbfndBbbbbdbfjb"
        "fhjAbbfrBbpAptdbbdbbbdbfdbdbflfrbbbdbfjbfrpnfrnAfhdbdbfjbfrAbbfrhpnpBnpbfAntlzCfArhbbbdbdbdfbfbbbdhdfbpbdbbb"
        "bdbfbbbdbpbfpbddbbpbfAtbbbbbbbdhbbbdbfjbfrbbbdbfjbfrhtbfpbBbdfbpbfAlhbxvAzvblrhbdbbbbffbbbdbfjbfrdfbpbfhAlbf"
        "rAxdbbbdbfjbfrnnbfrApdhAfpAhbfndAzbAhdDbrdddhfbbfAlfAbvAhfldbAddbpdbfrAhnfpCxAzpAxAttAbbjbdAjt";
};

struct Iq3XxsGrid : GridShape<256, 4> {
    static constexpr const char* kGaps =
        "abbebdabgiybdbebgdcbgklhbbegbgbdjfndfabkAisteklbdfspAywtdbunpbebgbebbkaxbggbAubebggAhfbnimpkdAiAndrslBynAfbg"
        "bebdciAebbcbggAadahbgfabmamtgdArdAgnxtjAaBqbkwAbgbgbumefbnikbAabemuporBiosfflAaAeruAnutknbldBytoapfqAdAeAkkA"
        "gnuBycbnAxwwhfpwAenAfhAoAckdAihwCaArnAxpbnAcAfAdAkAjfBrAgAkAwAnnAxbbarpArjApAaevmnuAgpAebrBp";
};

struct Iq3SGrid : GridShape<512, 4> {
    static constexpr const char* kGaps =
        "aaacbaaabbbadfebcbbbebgccaaabdadccdbdgmdefadbacccdcdfcbbbmchfdcbgbcfdbmbdckdbcffcfojblbdefdboekcbnqogbblbdem"
        "dtaabdabbbabgcbnbcifabcbdegcfgbnfbjcbadffcjcjgccacffadeqfkbebmbgdbdugcfgboAmdcmbAabebgldqfhabbbabbbcbdabgbbc"
        "bmacbcbfcdccdcfgxccjbegbjdjcdbcdibebgfnkficgcdycgeimakmhbejAbdtdmbkezgbbbcgbbebcbjfhbbgebmpjdbjfjblygdebdaib"
        "dfnhfedgqfdmgbkejjmssAfbmbkAidffdccggpjebbgfeffdtbeedjeocflebebgdAibrkaylbjAgyqtxekkfyfdfndcclfebbegiAffijef"
        "mweaomelffcljlAjlsbBcAfbnBcbblbuppgAcvrfkefhleoBanoncytuAaAobBadciblblfpgkobAbcdfcgqyxcnvdfexAppAfwAm";
};

}  // namespace
}  // namespace stoker
