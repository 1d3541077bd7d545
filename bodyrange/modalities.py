"""The modalities that are located by their pixels."""

from typing import Literal, get_args

Modality = Literal["CT", "MR"]
MODALITIES: tuple[Modality, ...] = get_args(Modality)
