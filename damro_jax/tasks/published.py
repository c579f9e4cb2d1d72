"""The PyTorch figures of the DAMRO paper (Gong et al., 2024). Each is one sampled run."""

import re

from damro_jax.tasks.base import Task

MODELS = {"llava": "LLaVA-1.5-7B", "llava-next": "LLaVA-NeXT-7B", "instructblip": "InstructBLIP-7B"}
MODEL_NAMES = {
    "llava": r"llava-?v?1[._]5-7b",
    "llava-next": r"llava-(v?1[._]6|next)-vicuna-7b",
    "instructblip": r"instructblip-vicuna-7b",
}
# What may follow in the name of an unchanged copy. Anything else suggests a fine-tune.
COPY_SUFFIXES = r"([-_.](hf|orbax|jax|fp16|bf16))*(/snapshots/\w+)?/?$"

# The start of `Task.fingerprint` for each of the paper's sets of questions.
SPLITS = {
    "79fc1db46e75a0e0": "random",
    "19f3f715747f743a": "popular",
    "b84f8c6bfbdad1b8": "adversarial",
    "4bdb8a87394967c8": "captions",
    "8c82c4b4c62a0075": "existence",
    "a44f84f24a5f0c2a": "count",
    "82280611dd03e2f5": "position",
    "7d4e4f098a181d6d": "color",
}

# fmt: off
# Table 10, since Table 2 misprints three accuracies: precision, recall, F1 and accuracy on each split. InstructBLIP's
# adversarial F1 under VCD is printed as 79.59, but is 80.59 by its own precision and recall.
POPE = {
    "llava": {
        "original": ((92.321, 73.733, 81.987, 83.8), (89.7, 73.733, 80.937, 82.633), (83.864, 73.8, 78.511, 79.8)),
        "damro": ((94.557, 81.067, 87.294, 88.2), (89.28, 81.067, 84.976, 85.667), (82.677, 81.133, 81.898, 82.067)),
        "vcd": ((91.886, 83.8, 87.657, 88.2), (87.231, 83.8, 85.481, 85.767), (79.343, 83.733, 81.479, 80.967)),
        "m3id": ((96.331, 75.267, 84.506, 86.2), (92.923, 75.267, 83.168, 84.767), (88.185, 75.133, 81.138, 82.533)),
    },
    "llava-next": {
        "original": ((96.5, 75.6, 84.785, 86.433), (92.571, 75.6, 83.229, 84.767), (87.761, 75.533, 81.189, 82.5)),
        "damro": ((94.749, 85.4, 89.832, 90.333), (90.594, 85.4, 87.92, 88.267), (84.72, 85.4, 85.059, 85.0)),
        "vcd": ((96.187, 82.4, 88.76, 89.567), (92.17, 82.4, 87.01, 87.7), (87.34, 82.4, 84.803, 85.233)),
        "m3id": ((97.457, 79.2, 87.385, 88.567), (93.913, 79.2, 85.931, 87.033), (91.314, 79.2, 84.827, 85.833)),
    },
    "instructblip": {
        "original": ((81.975, 79.133, 80.523, 80.867), (79.112, 79.067, 79.093, 79.1), (74.829, 80.067, 77.359, 76.567)),  # noqa: E501
        "damro": ((85.89, 84.0, 84.934, 85.1), (80.089, 83.667, 81.839, 81.433), (76.01, 84.067, 79.835, 78.767)),
        "vcd": ((89.694, 80.067, 84.607, 85.433), (83.907, 79.6, 81.697, 82.167), (81.052, 80.133, 80.59, 80.7)),
        "m3id": ((93.451, 70.4, 80.304, 82.733), (90.0, 70.8, 79.254, 81.467), (88.314, 70.533, 78.428, 80.6)),
    },
}
# Table 3: CHAIR_s and CHAIR_i, under the short prompt.
CHAIR = {
    "llava": {"original": (12.4, 7.2), "vcd": (7.6, 4.1), "m3id": (9.2, 5.3), "damro": (6.0, 3.6)},
    "llava-next": {"original": (4.2, 9.0), "vcd": (3.0, 4.1), "m3id": (4.2, 6.8), "damro": (3.0, 5.2)},
    "instructblip": {"original": (7.8, 5.2), "vcd": (3.2, 1.9), "m3id": (5.2, 3.7), "damro": (2.8, 1.7)},
}
# Table 11: the four hallucination tasks, and their total.
MME = {
    "llava": {
        "original": (185.0, 98.3, 115.0, 138.3, 536.6), "vcd": (195.0, 100.0, 123.33, 146.67, 565.0),
        "m3id": (180.0, 121.67, 123.33, 143.33, 568.33), "damro": (180.0, 131.67, 128.3, 153.3, 593.27),
    },
    "llava-next": {
        "original": (165.0, 116.67, 103.33, 131.66, 516.66), "vcd": (195.0, 126.0, 110.0, 146.0, 577.0),
        "m3id": (195.0, 105.0, 111.67, 155.0, 566.67), "damro": (190.0, 123.33, 140.0, 133.33, 586.66),
    },
    "instructblip": {
        "original": (160.0, 75.0, 68.3, 103.3, 406.6), "vcd": (170.0, 78.3, 61.67, 98.33, 408.3),
        "m3id": (190.0, 70.0, 76.67, 135.0, 471.67), "damro": (185.0, 65.0, 61.0, 115.0, 426.0),
    },
}
# Tables 7 to 9: LLaVA-1.5 decoding from its top k tokens alone. POPE is the random split. CHAIR (s, i and recall) goes
# with the detailed prompt, as the figures beside that table do, and has all tokens under None.
POPE_TOP = {
    1: (89.93, 70.87, 79.27, 81.47), 2: (90.47, 69.6, 78.67, 81.13), 5: (93.29, 64.93, 76.57, 80.13),
    10: (94.76, 63.93, 76.35, 80.2), 100: (95.5, 66.47, 78.38, 81.67),
}
CHAIR_TOP = {
    1: (58.6, 18.4, 61.4), 2: (53.6, 17.0, 61.0), 5: (57.8, 15.1, 67.0), 10: (50.6, 14.4, 60.5),
    100: (57.8, 15.1, 67.0), None: (60.2, 16.8, 68.1),
}
MME_TOP = {
    1: (175.0, 81.67, 98.33, 116.67, 471.67), 2: (180.0, 91.67, 96.66, 136.66, 504.99),
    5: (168.33, 90.0, 116.67, 125.0, 500.0), 10: (178.33, 80.0, 96.66, 118.33, 473.32),
    100: (170.0, 80.0, 90.0, 121.67, 461.67),
}
# Table 4: accuracy and detailedness on that many questions, plain and with DAMRO.
JUDGED_QUESTIONS = 90
JUDGED = {
    "llava": ((5.356, 5.067), (6.611, 6.078)),
    "llava-next": ((6.456, 6.332), (7.189, 6.656)),
    "instructblip": ((5.833, 5.4), (6.756, 5.967)),
}
# fmt: on


def is_paper_model(name: str, family: str) -> bool:
    return family in MODELS and bool(re.search(MODEL_NAMES[family] + COPY_SUFFIXES, name.lower()))


def paper_splits(task: Task, *, by_name: bool = False) -> dict[str, str]:
    """The paper's name for each of the task's splits that is the paper's; `by_name` goes by looks alone."""
    names = task.paper_splits
    if by_name:
        found = {split: name for split in task.splits for name in names if name in split.lower() or len(names) == 1}
    else:
        found = {split: SPLITS[key] for split in task.splits if (key := task.fingerprint(split)[:16]) in SPLITS}
    if len(found) == len(task.splits) and sorted(found.values()) == sorted(names):
        found[task.overall_name] = task.overall_name
    return found


def is_paper_data(task: Task) -> bool:
    """Whether every split that the paper could have is the paper's. MME's other tasks do not count."""
    return len(paper_splits(task).keys() & task.splits) >= min(len(task.splits), len(task.paper_splits))
