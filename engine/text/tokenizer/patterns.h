/* The regular expressions by which byte-level tokenizers split text, as their files spell them. */
#ifndef QUENCH_TEXT_TOKENIZER_PATTERNS_H
#define QUENCH_TEXT_TOKENIZER_PATTERNS_H

#define CONTRACTIONS "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
#define LEAD "[^\\r\\n\\p{L}\\p{N}]?"
#define SPACES "|\\s*[\\r\\n]+|\\s+(?!\\S)|\\s+"
#define SIGNS "| ?[^\\s\\p{L}\\p{N}]+[\\r\\n]*" SPACES
#define SIGNS_AND_SLASH "| ?[^\\s\\p{L}\\p{N}]+[\\r\\n/]*" SPACES
#define UPPER(but) "[\\p{Lu}\\p{Lt}\\p{Lm}\\p{Lo}\\p{M}" but "]"
#define LOWER(but) "[\\p{Ll}\\p{Lm}\\p{Lo}\\p{M}" but "]"
#define CASED_WORDS(but, ending)                                                                   \
    LEAD UPPER(but) "*" LOWER(but) "+" ending "|" LEAD UPPER(but) "+" LOWER(but) "*" ending

#define LLAMA3_PATTERN CONTRACTIONS "|" LEAD "\\p{L}+|\\p{N}{1,3}" SIGNS
#define QWEN2_PATTERN CONTRACTIONS "|" LEAD "\\p{L}+|\\p{N}" SIGNS
#define QWEN35_PATTERN                                                                             \
    CONTRACTIONS "|" LEAD "[\\p{L}\\p{M}]+|\\p{N}| ?[^\\s\\p{L}\\p{M}\\p{N}]+[\\r\\n]*" SPACES
#define TEKKEN_PATTERN CASED_WORDS("", "") "|\\p{N}" SIGNS_AND_SLASH
#define GPT4O_PATTERN CASED_WORDS("", CONTRACTIONS "?") "|\\p{N}{1,3}" SIGNS_AND_SLASH
#define KIMI_PATTERN                                                                               \
    "[\\p{Han}]+|" CASED_WORDS("&&[^\\p{Han}]", CONTRACTIONS "?") "|\\p{N}{1,3}" SIGNS

#endif
