/* The regular expressions with which well-known tokenizers cut a text into words, to the letter as
 * a tokenizer.json has them. */
#pragma once

#define NB_SPLIT_CONTRACTIONS "(?i:'s|'t|'re|'ve|'m|'ll|'d)|"
#define NB_SPLIT_LEAD "[^\\r\\n\\p{L}\\p{N}]?"
#define NB_SPLIT_BLANKS "|\\s*[\\r\\n]+|\\s+(?!\\S)|\\s+"
#define NB_SPLIT_SYMBOLS "| ?[^\\s\\p{L}\\p{N}]+[\\r\\n]*"
#define NB_SPLIT_UPPER "[\\p{Lu}\\p{Lt}\\p{Lm}\\p{Lo}\\p{M}]"
#define NB_SPLIT_LOWER "[\\p{Ll}\\p{Lm}\\p{Lo}\\p{M}]"

/* clang-format off */
#define NB_LLAMA3_PATTERN \
    NB_SPLIT_CONTRACTIONS NB_SPLIT_LEAD "\\p{L}+|\\p{N}{1,3}" NB_SPLIT_SYMBOLS NB_SPLIT_BLANKS
#define NB_QWEN2_PATTERN \
    NB_SPLIT_CONTRACTIONS NB_SPLIT_LEAD "\\p{L}+|\\p{N}" NB_SPLIT_SYMBOLS NB_SPLIT_BLANKS
#define NB_QWEN3_5_PATTERN \
    NB_SPLIT_CONTRACTIONS NB_SPLIT_LEAD "[\\p{L}\\p{M}]+|\\p{N}" \
    "| ?[^\\s\\p{L}\\p{M}\\p{N}]+[\\r\\n]*" NB_SPLIT_BLANKS
#define NB_TEKKEN_PATTERN \
    NB_SPLIT_LEAD NB_SPLIT_UPPER "*" NB_SPLIT_LOWER "+|" \
    NB_SPLIT_LEAD NB_SPLIT_UPPER "+" NB_SPLIT_LOWER "*" \
    "|\\p{N}| ?[^\\s\\p{L}\\p{N}]+[\\r\\n/]*" NB_SPLIT_BLANKS
/* clang-format on */
