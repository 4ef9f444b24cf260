"""Sizes of published models."""

from typing import NamedTuple


class Transformer(NamedTuple):
    name: str
    hidden: int
    intermediate: int
    heads: int
    key_heads: int
    head_size: int
    vocabulary: int


class Stage(NamedTuple):
    """Of a convolutional network."""

    name: str
    channels: int
    side: int


TRANSFORMERS = (
    Transformer("BERT-large", 1024, 4096, 16, 16, 64, 30522),
    Transformer("Gemma 2 2B", 2304, 9216, 8, 4, 256, 256000),
    Transformer("GPT-2", 768, 3072, 12, 12, 64, 50257),
    Transformer("GPT-2 XL", 1600, 6400, 25, 25, 64, 50257),
    Transformer("Llama 2 7B", 4096, 11008, 32, 32, 128, 32000),
    Transformer("Llama 2 13B", 5120, 13824, 40, 40, 128, 32000),
    Transformer("Llama 3 8B", 4096, 14336, 32, 8, 128, 128256),
    Transformer("Llama 3.2 1B", 2048, 8192, 32, 8, 64, 128256),
    Transformer("Mistral 7B", 4096, 14336, 32, 8, 128, 32000),
    Transformer("Phi-3 mini", 3072, 8192, 32, 32, 96, 32064),
    Transformer("Pythia 2.8B", 2560, 10240, 32, 32, 80, 50304),
    Transformer("Qwen2.5 0.5B", 896, 4864, 14, 2, 64, 151936),
    Transformer("Qwen2.5 7B", 3584, 18944, 28, 4, 128, 152064),
    Transformer("SmolLM2 135M", 576, 1536, 9, 3, 64, 49152),
    Transformer("T5-small", 512, 2048, 8, 8, 64, 32128),
    Transformer("TinyLlama", 2048, 5632, 32, 4, 64, 32000),
    Transformer("Whisper large", 1280, 5120, 20, 20, 64, 51865),
)
STAGES = (
    Stage("ConvNeXt-T", 96, 56),
    Stage("ConvNeXt-T", 192, 28),
    Stage("ConvNeXt-T", 384, 14),
    Stage("MobileNetV2", 144, 56),
    Stage("ResNet-18", 64, 56),
    Stage("ResNet-18", 128, 28),
    Stage("ResNet-18", 256, 14),
    Stage("Stable Diffusion", 320, 64),
    Stage("Stable Diffusion", 640, 32),
    Stage("VGG-16", 128, 112),
)
