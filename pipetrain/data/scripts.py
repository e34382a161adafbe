"""The scripts that put no spaces between words, as character ranges for regular expressions."""

HAN = "\u3400-\u9fff\U00020000-\U0003ffff"
KANA = "\u3040-\u30ff"
SOUTHEAST_ASIAN = "\u0e00-\u109f\u1780-\u17ff"
"""Thai, Lao, Tibetan, Burmese and Khmer."""
