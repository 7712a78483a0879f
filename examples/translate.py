"""Translates English with T5, on fastattn's own encoder-decoder.

    python examples/translate.py "Two dogs play in the snow." "The house is wonderful."

`fastattn generate` does the same from the command line, for files of any size.
"""

import argparse

from fastattn.models import TextModel

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("sentences", nargs="+")
parser.add_argument("--to", choices=("de", "fr", "ro"), default="de")
parser.add_argument("--model", default="google-t5/t5-small")
parser.add_argument("--int8", action="store_true", help="round the weights to 8 bits")
args = parser.parse_args()

translator = TextModel.from_pretrained(args.model, int8=args.int8)
# The task brings the prefix and the beam search that the checkpoint stores for it.
for translation in translator.generate(args.sentences, task=f"translation_en_to_{args.to}"):
    print(translation)
