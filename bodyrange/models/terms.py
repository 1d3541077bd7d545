"""The BodyPartExamined terms that a label can contain, with their codes (DICOM PS3.16, annex L)."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Term:
    """The coded concept of one BodyPartExamined term."""

    code: str
    """The SNOMED CT code."""
    meaning: str
    is_paired: bool = False
    """Whether the structure is bilateral. Labels omit laterality, because headers can misstate it."""


TERMS = {
    "HEAD": Term("69536005", "Head"),
    "NECK": Term("45048000", "Neck"),
    "HEADNECK": Term("774007", "Head and Neck"),
    "CHEST": Term("816094009", "Chest"),
    "ABDOMEN": Term("818981001", "Abdomen"),
    "PELVIS": Term("816092008", "Pelvis"),
    "CHESTABDOMEN": Term("416550000", "Chest and Abdomen"),
    "ABDOMENPELVIS": Term("818982008", "Abdomen and Pelvis"),
    "CHESTABDPELVIS": Term("416775004", "Chest, Abdomen and Pelvis"),
    "NECKCHEST": Term("417437006", "Neck and Chest"),
    "NECKCHESTABDOMEN": Term("416152001", "Neck, Chest and Abdomen"),
    "NECKCHESTABDPELV": Term("416319003", "Neck, Chest, Abdomen and Pelvis"),
    "WHOLEBODY": Term("38266002", "Entire body"),
    "HEART": Term("80891009", "Heart"),
    "BREAST": Term("76752008", "Breast", is_paired=True),
    "CSPINE": Term("122494005", "Cervical spine"),
    "TSPINE": Term("122495006", "Thoracic spine"),
    "LSPINE": Term("122496007", "Lumbar spine"),
    "CTSPINE": Term("1217257000", "Cervico-thoracic spine"),
    "TLSPINE": Term("1217256009", "Thoraco-lumbar spine"),
    "SPINE": Term("421060004", "Spine"),
    "LOWERLIMB": Term("61685007", "Lower limb", is_paired=True),
    "HIP": Term("24136001", "Hip joint", is_paired=True),
    "THIGH": Term("68367000", "Thigh", is_paired=True),
    "KNEE": Term("72696002", "Knee", is_paired=True),
    "LOWERLEG": Term("30021000", "Lower leg", is_paired=True),
    "ANKLE": Term("70258002", "Ankle joint", is_paired=True),
    "FOOT": Term("56459004", "Foot", is_paired=True),
    "UPPERLIMB": Term("53120007", "Upper limb", is_paired=True),
    "SHOULDER": Term("16982005", "Shoulder", is_paired=True),
    "WRIST": Term("74670003", "Wrist joint", is_paired=True),
}
