import copy
import itertools
import random
import warnings
from contextlib import suppress
from io import BytesIO

import pydicom
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydicom import uid

from bodyrange.io.dicom_index import build_element_index
from bodyrange.io.dicom_json import build_json_attributes, get_json_value
from bodyrange.labels.enrichment import Enricher, tags
from bodyrange.labels.schema import BodyPart, Label
from bodyrange.models.terms import TERMS
from tests import builders, mutations

SUFFIX = "[heart only, 24 of 61]"
NATIVE_SYNTAXES = [
    uid.ExplicitVRLittleEndian,
    uid.ImplicitVRLittleEndian,
    uid.ExplicitVRBigEndian,
    uid.DeflatedExplicitVRLittleEndian,
]


def make_enricher(
    dataset, found="CHEST", stated=None, agrees=None, status="located", z_mm=(25,), label_fields=(), **options
):
    label = Label(
        status=status,
        mapping=[(0, 0.5), (100, 0.9)],
        error_mm=11,
        bank="3f9c1a",
        body_part={"found": found, "stated": stated, "agrees": agrees},
        parts={
            "heart": {"coverage": "complete", "z_mm": {"bottom": 20, "top": 40}},
            "lungs": {"coverage": "partial", "z_mm": {"bottom": 10, "top": 100}},
            "liver": {"coverage": "partial", "z_mm": {"bottom": 0, "top": 15}},
        },
    )
    return Enricher(
        label.model_copy(update=dict(label_fields)),
        {dataset.SOPInstanceUID: z_mm},
        **{"modified_at": 0} | options,
    )


def enrich_to_bytes(dataset, **options):
    return b"".join(make_enricher(dataset, **options).enrich_stream([builders.to_bytes(dataset)]))


def enrich_dataset(dataset, **options):
    return pydicom.dcmread(BytesIO(enrich_to_bytes(dataset, **options)))


def read_private_block(dataset):
    block = dataset.private_block(0x0071, "BODYRANGE 1")
    return {number: block[number].value for number in range(0x100) if number in block}


@pytest.fixture(scope="module")
def template_slice(make_series):
    """A slice with nested undefined-length sequences before, between and after the enriched elements."""
    dataset = make_series(every=100)[0]
    dataset.private_block(0x0029, "SCANNER", create=True).add_new(1, "OB", b"\xfe\xff\xdd\xe0\0\0\0\0")
    for keyword in ("ProcedureCodeSequence", "RequestAttributesSequence", "DigitalSignaturesSequence"):
        inner = builders.make_item(PurposeOfReferenceCodeSequence=[builders.make_item(CodeValue="1")])
        inner["PurposeOfReferenceCodeSequence"].is_undefined_length = True
        inner.is_undefined_length_sequence_item = True
        dataset.update({keyword: [inner, builders.make_item()]})
        dataset[keyword].is_undefined_length = True
    return dataset


@pytest.fixture(scope="module")
def encoded_files(template_slice):
    """A small file and its enricher, by transfer syntax."""
    small = builders.copy_instance(template_slice, Rows=8, Columns=8, PixelData=bytes(range(128)))
    files = {
        syntax: builders.to_bytes(builders.set_transfer_syntax(copy.deepcopy(small), syntax))
        for syntax in NATIVE_SYNTAXES
    }
    return {syntax: (data, make_enricher(small, description_suffix=SUFFIX)) for syntax, data in files.items()}


@pytest.fixture
def image(template_slice):
    return copy.deepcopy(template_slice)


def test_empty_attributes_are_filled_and_change_is_recorded(image):
    result = enrich_dataset(image)
    assert result.BodyPartExamined == "CHEST"
    (region,) = result.AnatomicRegionSequence
    assert (region.CodeValue, region.CodingSchemeDesignator) == ("816094009", "SCT")
    assert read_private_block(result) == {1: "CHEST", 3: 11, 4: "3f9c1a", 0x10: 0.6, 0x11: ["HEART", "LUNGS"]}
    (record,) = result.OriginalAttributesSequence
    assert (record.ReasonForTheAttributeModification, record.ModifyingSystem) == ("COERCE", "bodyrange")
    assert record.ModifiedAttributesSequence[0].BodyPartExamined == ""
    assert result.ContributingEquipmentSequence[0].PurposeOfReferenceCodeSequence[0].CodeValue == "109103"


@pytest.mark.parametrize(
    ("stated", "agrees", "replace", "expected_part", "contradicted"),
    [
        ("LUNG", True, False, "LUNG", None),
        ("LUNG", True, True, "LUNG", None),
        ("ODD", None, True, "ODD", None),
        ("HEAD", False, False, "HEAD", "HEAD"),
        ("HEAD", False, True, "CHEST", "HEAD"),
    ],
)
def test_body_part_is_replaced_only_if_contradicted_and_requested(
    image, stated, agrees, replace, expected_part, contradicted
):
    image.BodyPartExamined = stated
    result = enrich_dataset(image, stated=stated, agrees=agrees, replace=replace)
    assert (result.BodyPartExamined, read_private_block(result).get(2)) == (expected_part, contradicted)
    records = result.get("OriginalAttributesSequence", [])
    old = [record.ModifiedAttributesSequence[0].get("BodyPartExamined") for record in records]
    assert any(old) == (expected_part != stated) and set(old) <= {None, stated}


@pytest.mark.parametrize(
    ("found", "stated", "expects_code"),
    [
        ("CHEST", "CHEST", True),
        ("CHEST", "Thorax", True),
        ("CHEST", "LUNG", True),
        ("CHESTABDPELVIS", "ABDOMEN", True),
        ("WRIST", "WRIST", True),
        ("CHEST", "HEAD", False),
        ("CHEST", "ABDOMEN", False),
        ("ABDOMEN", "CHEST", False),
        ("CHEST", "NECK", False),
        ("CHEST", "ODD", False),
        ("HEART", "TSPINE", False),
        ("WRIST", "CHEST", False),
    ],
)
def test_region_code_is_added_only_if_consistent_with_body_part(image, found, stated, expects_code):
    image.BodyPartExamined = stated
    # Partial overlap is agreement.
    result = enrich_dataset(image, found=found, stated=stated, agrees=True)
    assert (result.BodyPartExamined, read_private_block(result)[1]) == (stated, found)
    codes = [region.CodeValue for region in result.get("AnatomicRegionSequence", [])]
    assert codes == [TERMS[found].code] * expects_code


@pytest.mark.parametrize(
    ("value", "meaning", "expected_part"),
    [("69536005", "Kopf", ""), ("T-D1100", "Head", ""), ("1", "Lung", "CHEST"), ("38266002", "", "CHEST")],
)
def test_body_part_is_added_only_if_consistent_with_region_code(image, value, meaning, expected_part):
    image.AnatomicRegionSequence = [builders.make_item(CodeValue=value, CodeMeaning=meaning)]
    result = enrich_dataset(image)
    assert (result.get("BodyPartExamined", ""), result.AnatomicRegionSequence[0].CodeValue) == (
        expected_part,
        value,
    )


def test_arm_has_term_without_coordinate(image):
    result = enrich_dataset(
        image, found="WRIST", label_fields={"mapping": None, "error_mm": None, "parts": {}}
    )
    assert result.BodyPartExamined == "WRIST"
    assert read_private_block(result) == {1: "WRIST", 3: None, 4: "3f9c1a", 0x10: None, 0x11: ""}


@pytest.mark.parametrize(("numbering", "expected_vertebrae"), [("sure", ["T9"]), ("unsure", [])])
def test_vertebra_is_listed_only_if_numbering_is_sure(image, numbering, expected_vertebrae):
    vertebrae = {"T8": (0, 0, 48), "T9": (0, 0, 24), "T10": (0, 0, 0)}
    result = enrich_dataset(image, label_fields={"vertebrae": vertebrae, "numbering": numbering})
    assert read_private_block(result)[0x11] == ["HEART", "LUNGS", *expected_vertebrae]


@pytest.mark.parametrize("syntax", NATIVE_SYNTAXES[:2])
@pytest.mark.parametrize(
    ("stated", "edited", "expected_part"),
    [("", None, "PELVIS"), ("CHEST", None, "CHEST"), ("", "LUNG", "LUNG"), ("HIP", None, "HIP")],
)
def test_new_label_replaces_only_previously_enriched_values(image, syntax, stated, edited, expected_part):
    image.BodyPartExamined = stated
    builders.set_transfer_syntax(image, syntax)
    forwarded = enrich_dataset(image, stated=stated, agrees=stated != "HIP")
    forwarded.BodyPartExamined = edited or forwarded.BodyPartExamined
    result = enrich_dataset(forwarded, found="PELVIS", stated=stated)
    meanings = [region.CodeMeaning for region in result.get("AnatomicRegionSequence", [])]
    assert (result.BodyPartExamined, meanings) == (
        expected_part,
        ["Pelvis"] * (expected_part in ("PELVIS", "HIP")),
    )
    assert 2 not in read_private_block(result)
    assert enrich_to_bytes(result, found="PELVIS", stated=stated) == builders.to_bytes(result)


def test_new_label_replaces_previously_written_site_term(image):
    forwarded = enrich_dataset(image, label_fields={"body_part": BodyPart(found="CHEST", site_term="THORAX")})
    assert (
        enrich_dataset(forwarded, found="PELVIS", site_terms={"CHEST": "THORAX"}).BodyPartExamined == "PELVIS"
    )


def test_malformed_metadata_is_unchanged(image):
    metadata = image.to_json_dict() | {"0008103E": {"Value": ["It has no VR."]}}
    assert (
        make_enricher(image).enrich_metadata(metadata)
        == make_enricher(image).enrich_search_result(metadata)
        == metadata
    )


def test_multi_valued_description_is_joined_with_slash(image):
    row = build_json_attributes(SeriesDescription=["Chest", "Abdomen"], BodyPartExamined=["CHEST", "ABDOMEN"])
    assert make_enricher(image, stated="CHEST", description_suffix=SUFFIX).enrich_search_result(
        row
    ) == row | build_json_attributes(SeriesDescription=f"Chest/Abdomen {SUFFIX}")


@pytest.mark.parametrize(
    "syntax", [*NATIVE_SYNTAXES, uid.JPEGLosslessSV1, uid.JPEG2000Lossless, uid.RLELossless]
)
def test_enrichment_is_idempotent_and_preserves_other_elements(image, syntax):
    image.BodyPartExamined = "HEAD"
    builders.set_transfer_syntax(image, syntax)
    enriched_bytes = enrich_to_bytes(
        image, stated="HEAD", agrees=False, replace=True, description_suffix=SUFFIX
    )
    before, after = (
        pydicom.dcmread(BytesIO(builders.to_bytes(image))),
        pydicom.dcmread(BytesIO(enriched_bytes)),
    )
    changed = {element.keyword for element in before if after[element.tag] != element}
    assert changed == {"BodyPartExamined", "SeriesDescription"}
    assert after.file_meta == before.file_meta and after.PixelData == before.PixelData
    assert list(after.keys()) == sorted(after.keys())
    relabelled = make_enricher(
        image, stated="CHEST", agrees=True, replace=True, description_suffix=SUFFIX, modified_at=1e9
    )
    assert b"".join(relabelled.enrich_stream([enriched_bytes])) == enriched_bytes


def test_file_without_preamble_or_meta_is_enriched(image):
    pydicom.dcmwrite(buffer := BytesIO(), pydicom.Dataset(image), implicit_vr=True, little_endian=True)
    result = pydicom.dcmread(BytesIO(b"".join(make_enricher(image).enrich_stream([buffer.getvalue()]))))
    assert result.BodyPartExamined == "CHEST" and result.PixelData == image.PixelData


def test_stale_group_lengths_are_removed(image):
    data = builders.to_bytes(image)
    offset = data.index(b"\x18\x00", data.index(b"\x10\x00\x40\x00CS"))
    data = data[:offset] + b"\x18\x00\x00\x00UL\x04\x00\x10\x00\x00\x00" + data[offset:]
    assert 0x00180000 in pydicom.dcmread(BytesIO(data))
    assert 0x00180000 not in pydicom.dcmread(BytesIO(b"".join(make_enricher(image).enrich_stream([data]))))


def test_file_and_json_enrichment_are_equal(image, tmp_path):
    image.update({"Laterality": "", "SpecificCharacterSet": "ISO_IR 100", "SeriesDescription": "Körper"})
    enricher, (path,) = (
        make_enricher(image, description_suffix=SUFFIX),
        builders.write_datasets([image], tmp_path),
    )
    expected = pydicom.dcmread(BytesIO(b"".join(enricher.enrich_file(path)))).to_json_dict()
    assert get_json_value(expected, "SeriesDescription") == f"Körper {SUFFIX}"
    metadata = image.to_json_dict()
    assert enricher.enrich_metadata(metadata) == expected == enricher.enrich_metadata(expected)
    assert metadata == image.to_json_dict()


@pytest.mark.parametrize(("stated", "expected_part"), [(None, "CHEST"), ("LUNG", "LUNG")])
def test_search_result_gets_body_part_and_suffix(image, stated, expected_part):
    row = make_enricher(image, stated=stated, description_suffix=SUFFIX).enrich_search_result(
        build_json_attributes(SeriesDescription="Thorax")
    )
    assert row == build_json_attributes(SeriesDescription=f"Thorax {SUFFIX}", BodyPartExamined=expected_part)


@pytest.mark.parametrize("syntax", NATIVE_SYNTAXES[:2])
@pytest.mark.parametrize("repeats", [1, 9])
@pytest.mark.parametrize(
    ("character_set", "encoded"),
    [
        ("ISO_IR 192", "胸部 CT é".encode()),
        ("ISO_IR 13", "ｷｮｳﾌﾞCT".encode("shift_jis")),
        (["", "ISO 2022 IR 87"], "CT胸部単純撮".encode("iso2022_jp")),
        (["ISO 2022 IR 13", "ISO 2022 IR 87"], b"\xb7\xb6 \x1b$B6;It6;It\x1b(J"),
        (["", "ISO 2022 IR 149"], b"CT \x1b$)C" + "흉부흉부".encode("euc_kr")),
        ("GB18030", "胸部乗CT部部".encode("gb18030")),
        ("ISO_IR 144", "Грудь 1".encode("iso8859_5")),
    ],
)
def test_suffix_is_appended_in_any_character_set(image, syntax, character_set, encoded, repeats):
    image.SpecificCharacterSet = character_set
    # pydicom's length check counts bytes, not characters.
    with warnings.catch_warnings(action="ignore"):
        image.SeriesDescription = encoded = encoded * repeats
        image.ContributingEquipmentSequence = [builders.make_item(InstitutionName=encoded)]
        builders.set_transfer_syntax(image, syntax)
        text = pydicom.dcmread(BytesIO(builders.to_bytes(image))).SeriesDescription
        enriched_bytes = enrich_to_bytes(image, description_suffix=SUFFIX)
        result = pydicom.dcmread(BytesIO(enriched_bytes))
        assert (
            b"".join(make_enricher(image, description_suffix=SUFFIX).enrich_stream([enriched_bytes]))
            == enriched_bytes
        )
    assert result.SeriesDescription == f"{text[:41]} {SUFFIX}"
    old = result.OriginalAttributesSequence[0].ModifiedAttributesSequence[0]
    assert old.get_item("SeriesDescription").value.rstrip() == encoded
    assert result.ContributingEquipmentSequence[0].get_item("InstitutionName").value.rstrip() == encoded


def test_third_party_records_and_private_blocks_are_preserved(image):
    image.private_block(0x0071, "SIEMENS MED PT", create=True).add_new(1, "LO", "theirs")
    image.OriginalAttributesSequence = [builders.make_item(ModifyingSystem="router")]
    image.AnatomicRegionSequence = [builders.make_item(CodeValue="39607008")]
    result = enrich_dataset(image)
    assert result[0x00711001].value == "theirs" and read_private_block(result)[1] == "CHEST"
    assert [record.ModifyingSystem for record in result.OriginalAttributesSequence] == ["router", "bodyrange"]
    assert result.AnatomicRegionSequence == image.AnatomicRegionSequence


def test_each_frame_has_body_coordinate(image):
    values = read_private_block(enrich_dataset(image, z_mm=[50, 0]))
    assert (values[0x10], values[0x11]) == ([0.7, 0.5], ["LUNGS", "LIVER"])


@pytest.mark.parametrize(
    ("status", "modality"), [("uncertain", "CT"), ("unsupported", "CT"), ("located", "MR")]
)
def test_unlocated_or_non_ct_instance_is_unchanged(image, status, modality):
    image.Modality = modality
    assert enrich_to_bytes(image, status=status, description_suffix=SUFFIX) == builders.to_bytes(image)
    assert make_enricher(image, status=status).enrich_metadata(image.to_json_dict()) == image.to_json_dict()


def test_instance_with_invalid_values_is_enriched(image):
    with warnings.catch_warnings(action="ignore"):
        image.update(
            {"SpecificCharacterSet": "KLINGON", "BodyPartExamined": "kopf/hals", "SeriesDescription": "ä"}
        )
        result = enrich_dataset(image, stated="kopf/hals", agrees=False, description_suffix=SUFFIX)
        assert (read_private_block(result)[2], result.SeriesDescription) == ("kopf/hals", f"ä {SUFFIX}")


@given(size=st.integers(1, 3000))
def test_stream_buffers_only_header(template_slice, size):
    data, enricher = builders.to_bytes(template_slice), make_enricher(template_slice)
    chunks = (data[offset : offset + size] for offset in range(0, len(data), size))
    output_chunks = enricher.enrich_stream(chunks)
    first, rest = next(output_chunks), list(chunks)
    assert sum(map(len, rest)) > len(data) - 10_000
    assert b"".join([first, *output_chunks, *rest]) == enrich_to_bytes(template_slice)


def read_raw_values(data):
    """Return the raw value of each element as pydicom parses it, or None if it finds no PixelData."""
    with suppress(Exception):
        dataset = pydicom.dcmread(BytesIO(data), force=True)
        values = {tag: dataset.get_item(tag, keep_deferred=True).value for tag in dataset.keys()}  # noqa: SIM118
        values |= {tag: len(items) for tag, items in values.items() if isinstance(items, pydicom.Sequence)}
        return values if "PixelData" in dataset else None


@pytest.mark.filterwarnings("ignore")
@settings(max_examples=300)
@given(syntax=st.sampled_from(NATIVE_SYNTAXES[:3]), seed=st.integers(0, 10**9))
def test_corrupt_header_is_unchanged_or_parses_identically(encoded_files, syntax, seed):
    valid_bytes, enricher = encoded_files[syntax]
    data = mutations.apply_mutations(valid_bytes, random.Random(seed))
    result = b"".join(enricher.enrich_stream([data[:700], data[700:]]))
    if result != data and (before := read_raw_values(data)):
        after = read_raw_values(result)
        preserved_tags = [
            tag
            for tag in before
            if not tags.is_series_tag(tag) and tag.element and tag.group not in (0, 2, 0x71)
        ]
        assert [after[tag] for tag in preserved_tags] == [before[tag] for tag in preserved_tags]


def test_single_implicit_vr_element_in_explicit_file_is_tolerated(encoded_files):
    valid_bytes, enricher = encoded_files[uid.ExplicitVRLittleEndian]
    header, expected = (
        build_element_index(valid_bytes).header,
        pydicom.dcmread(BytesIO(b"".join(enricher.enrich_stream([valid_bytes])))),
    )
    short_vr_indices = [
        index for index in range(2, len(header.locations)) if header.get_vr(index) not in ("SQ", "OB")
    ]
    assert len(short_vr_indices) > 20
    for index in short_vr_indices:
        _, _, offset, length = header.locations[index]
        data = valid_bytes[: offset - 4] + length.to_bytes(4, "little") + valid_bytes[offset:]
        assert pydicom.dcmread(BytesIO(b"".join(enricher.enrich_stream([data])))) == expected


def test_unsorted_tags_are_enriched_and_duplicate_tag_leaves_file_unchanged(encoded_files):
    valid_bytes, enricher = encoded_files[uid.ExplicitVRLittleEndian]
    sex = b"\x10\x00\x40\x00CS"
    unsorted, duplicated = (
        valid_bytes.replace(sex, other) for other in (b"\x21\x00\x40\x00CS", b"\x08\x00\x60\x00CS")
    )
    result = pydicom.dcmread(BytesIO(b"".join(enricher.enrich_stream([unsorted]))))
    assert result.BodyPartExamined == "CHEST" and 0x0021_0040 in result and len(result.PixelData) == 128
    assert duplicated != valid_bytes and b"".join(enricher.enrich_stream([duplicated])) == duplicated


def test_dciodvfy_finds_no_new_error(make_series, dicom_errors, tmp_path):
    (image,), before, after = make_series(every=100), tmp_path / "before", tmp_path / "after"
    del image.ImageLaterality
    cases = [(found, None, "") for found in TERMS]
    cases += itertools.product(
        ["CHEST", "CHESTABDOMEN", "LOWERLIMB"], [None, "LUNG", "HEAD"], [None, "", "R"]
    )
    for found, stated, side in cases:
        tags = {"BodyPartExamined": stated, "Laterality": side}
        case = builders.copy_instance(
            image, **{name: text for name, text in tags.items() if text is not None}
        )
        before.write_bytes(builders.to_bytes(case))
        options = {"found": found, "stated": stated, "agrees": stated != "HEAD", "replace": True}
        after.write_bytes(enrich_to_bytes(case, description_suffix=SUFFIX, **options))
        if errors := dicom_errors(after):
            assert errors <= dicom_errors(before), (found, stated, side)
        assert pydicom.dcmread(after).get("Laterality") == "R" or side != "R"


def test_disagreeing_body_part_is_kept_if_partly_in_view(image):
    image.BodyPartExamined = "ABDOMEN"
    part = BodyPart(found="CHEST", stated="ABDOMEN", agrees=False, in_view=True)
    result = enrich_dataset(image, replace=True, label_fields={"body_part": part})
    assert result.BodyPartExamined == "ABDOMEN"
    assert "ABDOMEN" not in [element.value for element in result if element.tag.is_private]


def test_site_term_is_written_with_standard_code(image):
    image.BodyPartExamined = ""
    result = enrich_dataset(image, label_fields={"body_part": BodyPart(found="CHEST", site_term="THORAX")})
    assert (result.BodyPartExamined, result.AnatomicRegionSequence[0].CodeMeaning) == ("THORAX", "Chest")
