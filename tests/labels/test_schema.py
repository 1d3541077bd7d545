from bodyrange.label_warnings import SWAPPED_WARNING, LabelWarning
from bodyrange.labels.schema import Label, Range


def test_over_ranging_is_scan_length_beyond_landmarks_of_complete_parts():
    z_range_mm = {"bottom": 0, "top": 400}
    label = Label(
        status="located",
        z_mm=z_range_mm,
        parts={
            "lungs": {"coverage": "complete", "z_mm": z_range_mm},
            "liver": {"coverage": "partial", "z_mm": z_range_mm},
        },
        landmarks={"lung_bottom": 62.5, "lung_top": 380, "liver_top": 120, "liver_bottom": 0},
    )
    assert label.model_dump()["over_ranging_mm"] == {"lungs": {"bottom": 62.5, "top": 20}}
    swapped = label.model_copy(update={"landmarks": {"lung_bottom": 380, "lung_top": 62.5}})
    assert swapped.over_ranging_mm == {"lungs": Range(bottom=62.5, top=20)}
    assert label.model_copy(update={"status": "uncertain"}).over_ranging_mm == {}


def test_stored_json_preserves_warning_codes_and_messages():
    label = Label(
        status="located", warnings=[SWAPPED_WARNING, LabelWarning("damaged_file", "{file} is cut.", "a.dcm")]
    )
    public = Label.model_validate_json(label.to_stored_json()).model_dump()
    assert public["warning_codes"] == ["swapped", "damaged_file"]
    assert public["warnings"] == [str(SWAPPED_WARNING), "a.dcm is cut."]
