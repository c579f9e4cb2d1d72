"""The control that only says yes more often: a constant added to the logits of yes, matched to a method's yes-ratio."""

import numpy as np

BISECTIONS = 40
MAX_BIAS = 80.0


def sampled_with_bias(first_token: np.ndarray, yes_ratio: float) -> np.ndarray:
    """From the probabilities [questions, (yes, no)], those under the bias whose mean chance of yes is `yes_ratio`."""
    yes, no = first_token.T
    rest = np.maximum(1 - yes, no)
    low, high = -MAX_BIAS, MAX_BIAS
    for _ in range(BISECTIONS):
        bias = (low + high) / 2
        lifted = yes * np.exp(bias)
        low, high = (bias, high) if np.mean(lifted / (lifted + rest)) < yes_ratio else (low, bias)
    return np.stack([lifted, no], -1) / (lifted + rest)[:, None]


def greedy_with_bias(first_token: np.ndarray, yes_ratio: float) -> np.ndarray:
    """The verdicts when that share of the questions says yes: those whose yes stands highest over their no."""
    yes, no = np.log(np.maximum(first_token.T, np.finfo(float).tiny))
    thresholds = np.append(np.sort(yes - no), np.inf)
    says_yes = yes - no >= thresholds[round((1 - yes_ratio) * len(yes))]
    return np.stack([says_yes, ~says_yes], -1).astype(float)
