"""The spectrogram that Qwen's audio encoders take, which is Whisper's."""

import numpy as np
from torch import Tensor
from transformers import WhisperFeatureExtractor

from vllm_ascend_vit.media.sound import SAMPLE_RATE


def log_mel(samples: np.ndarray, mel_bins: int) -> Tensor:
    extract = WhisperFeatureExtractor(feature_size=mel_bins, sampling_rate=SAMPLE_RATE)
    options = {"sampling_rate": SAMPLE_RATE, "padding": "longest", "truncation": False, "return_tensors": "pt"}
    return extract(samples, **options)["input_features"][0]
