nibble_library(text
  SOURCES batcher.c dataset.c packing.c tokenizer.c
          data/block.c data/format.c data/labels.c data/reader.c data/record.c data/shape.c
          tokenizer/added_tokens.c tokenizer/bpe.c tokenizer/component.c tokenizer/decoder.c
          tokenizer/merges.c tokenizer/nfc.c tokenizer/normalizer.c tokenizer/pattern.c
          tokenizer/piece.c tokenizer/post_processor.c tokenizer/pre_tokenizer.c tokenizer/utf8.c
          tokenizer/vocabulary.c
  USES nibble_base PkgConfig::pcre2 PkgConfig::utf8proc)
