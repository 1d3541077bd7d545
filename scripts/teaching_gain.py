"""Train without the neck scans, add three as prototypes to a running service, and measure the gain on the rest.

python -m scripts.teaching_gain ../shared/ct/labels.json
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np

from bodyrange.io.training_set import load_training_set
from bodyrange.models.labelled_scan import LabelledScan
from bodyrange.models.localization.bank import Bank
from bodyrange.models.paper.protocol import compute_paper_error_mm
from bodyrange.models.training.bank_training import train_bank
from tests import builders
from tests.fixtures.service import Service

PROTOTYPE_COUNT = 3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("labels", type=Path)
    parser.add_argument("--bank", type=Path, help="cache file for the bank trained without neck scans")
    arguments = parser.parse_args()
    scans = load_training_set(arguments.labels)
    necks = [scan for scan in scans if "dens_top" in scan.landmarks]
    trunks = [scan for scan in scans if "heart_bottom" in scan.landmarks][::8]
    held_out_patients = {scan.patient for scan in necks + trunks}

    with tempfile.TemporaryDirectory() as directory:
        path = arguments.bank or Path(directory, "bank.npz")
        if not path.exists():
            train_bank([scan for scan in scans if scan.patient not in held_out_patients]).save(path)
        print(f"Without necks: {len(Bank.load(path).prototypes)} prototypes")
        with Service(directory, bank=path) as service:

            def label_scan(scan: LabelledScan) -> dict:
                return service.label(builders.write_nifti(scan.volume, Path(directory, "scan.nii")))[
                    "series"
                ][0]

            def report_errors(name: str, test_scans: list[LabelledScan]) -> None:
                labels = [label_scan(scan) for scan in test_scans]
                errors = [
                    _compute_error_mm(scan, result) for scan, result in zip(test_scans, labels, strict=True)
                ]
                located_count = sum(result["status"] == "located" for result in labels)
                print(f"  {name}: {np.mean(errors):.1f} mm, {located_count} of {len(test_scans)} located")

            for start in range(len(necks) // PROTOTYPE_COUNT):
                prototypes = necks[start :: len(necks) // PROTOTYPE_COUNT][:PROTOTYPE_COUNT]
                others = [scan for scan in necks if scan.patient not in {s.patient for s in prototypes}]
                print("Teaching", ", ".join(scan.name for scan in prototypes))
                uids = [_add_prototype(service, label_scan(scan), scan) for scan in prototypes]
                for use, phase in (("shipped", "before"), ("site", "after")):
                    service.http.put("/v1/bank", json={"use": use}).raise_for_status()
                    report_errors(f"other necks {phase}", others)
                    report_errors(f"unseen trunks {phase}", trunks)
                for uid in uids:
                    service.http.delete(f"/v1/series/{uid}").raise_for_status()


def _add_prototype(service: Service, label: dict, scan: LabelledScan) -> str:
    uid = label["series_uid"]
    service.http.put(f"/v1/series/{uid}/correction", json={"landmarks": scan.landmarks}).raise_for_status()
    service.http.put(f"/v1/prototypes/{uid}").raise_for_status()
    return uid


def _compute_error_mm(scan: LabelledScan, label: dict) -> float:
    """Return the paper's error measure for the label's mapping, whether or not it is located."""
    endpoints = np.array(label["mapping"])[[0, -1]]
    return compute_paper_error_mm(scan, endpoints[:, 0], endpoints[:, 1])


if __name__ == "__main__":
    main()
