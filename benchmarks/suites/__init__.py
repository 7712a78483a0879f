"""What the benchmark page measures. Each module is a suite, and lists its parts in `PARTS`.

A part takes the `Texts` and yields contests, jobs of `fastattn bench`, or untimed figures.
"""

# In the page's order, with their titles there.
SUITES = {
    "embedding": "Embedding beside ONNX Runtime",
    "decoding": "Decoding beside llama.cpp",
    "translation": "Translation beside CTranslate2",
    "models": "Other models beside the stock model",
    "training": "Training",
    "kernels": "Kernels",
    "sweep": "Kernels on other shapes",
    "calls": "Single calls",
    "functions": "Mask and score functions",
    "layouts": "Packed batches and pages",
    "switches": "Switching torch's function",
    "ring": "Ring attention",
    "precision": "Lower precisions",
    "gpu": "GPU kernels",
}
ENGINES = ("embedding", "decoding", "translation")
READING_TEXT = (*ENGINES, "models", "training", "precision")
