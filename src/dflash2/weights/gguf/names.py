"""What the name of a GGUF file says about it."""

import re

GGUF_PART = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)
# Files that are published beside a model and are not the model.
DRAFTER_FILE = re.compile(r"(^|[-_.])(dflash2?|dspark|draft)[-_.]", re.IGNORECASE)
COMPANION_FILE = re.compile(r"mmproj|^(mtp|eagle3)-|(^|[-_.])imatrix(_\w+)?\.gguf$", re.IGNORECASE)
