"""Search and statistics over HTTP, with a million labels."""

import datetime
import random
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

from sqlalchemy import insert, text

from benchmarks.harness import Bench, MissingRequirementError, ResultRow
from bodyrange.archive.search.index import build_index_rows, format_over_ranging
from bodyrange.labels.correction import Correction, apply_correction
from bodyrange.labels.schema import BodyPart, Label, Range, SeriesFacts
from bodyrange.models.anatomy import TRUNK_MM
from bodyrange.store.database import Database
from bodyrange.store.tables import FacetGroup, OverRanging, SearchEntry, SeriesLabel
from tests.fixtures.service import Service, run_postgresql

LABEL_COUNT = 1_000_000
TEMPLATE_COUNT = 1000
"""Labels built in Python. SQL copies them with other patients, dates and descriptions."""
DESCRIPTIONS_PER_TEMPLATE = 50
"""Gives 50,000 facet groups in total."""
FIRST_DAY = datetime.date(2017, 1, 1)
SERIES_PER_DAY = 300
PROTOCOLS = {
    "HEAD": (1.25, 1.56),
    "NECK": (0.93, 1.38),
    "CHEST": (0.52, 1.09),
    "ABDOMEN": (0.26, 0.76),
    "PELVIS": (-0.14, 0.34),
    "ABDOMENPELVIS": (-0.14, 0.76),
    "CHESTABDPELVIS": (-0.14, 1.09),
}
SEARCHES = {
    "the whole heart": "part=heart&coverage=complete",
    "thin axial series with the whole lungs": "part=lungs&coverage=complete&plane=axial&max_thickness_mm=1.5",
    "one patient": "patient_id=P41000",
    "a patient ID in the one box": "q=p41000",
    "a common word in the one box": "q=abdomen",
    "a rare description": "description=chest+protocol+17.",
    "one year, long ago": "date_from=2018-01-01&date_to=2018-12-31",
    "a description and a part that never meet": "description=head&part=pelvis",
    "a part and a vertebra that never meet": "part=head&vertebra=L3",
    "a part and a size that never meet": "part=head&min_images=500",
    "a word in the one box and a part that never meet": "q=abdomen&part=head",
    "two vertebrae that never meet": "part=C3&vertebra=S1",
    "a wrong tag": "agrees=false",
    "the whole heart, last page": "part=heart&coverage=complete&before=2000",
    "common filters that never meet": "part=heart&status=uncertain&agrees=true",
    "one study": "study_uid=1.2.250000",
    "a range of coordinates": "part=0.62..0.85&coverage=complete",
    "a range that no series covers": "part=0.2..1.5&coverage=complete",
}
SCANS = {
    "the whole heart, with its total": "series?part=heart&coverage=complete",
    "studies with L3": "studies?vertebra=L3",
    "statistics by station and protocol": "statistics?group_by=station&group_by=protocol",
    "statistics by month, with over-ranging": "statistics?group_by=month&over_ranging=lungs",
}
"""Requests that may read every label's index entry."""


def iter_rows(bench: Bench) -> Iterator[ResultRow]:
    for engine, new_url in (("SQLite", nullcontext), ("PostgreSQL", start_postgresql)):
        prefix = f"Search a million labels in {engine}: "
        names = {prefix + name: (f"series?{query}&total=false", 21, 0.05) for name, query in SEARCHES.items()}
        names |= {prefix + name: (path, 3, 2.0) for name, path in SCANS.items()}
        if not any(map(bench.is_selected, names)):
            continue
        with (
            new_url() as url,
            Service(bench.make_directory(), queue="threads", workers=0, database_url=url) as service,
        ):
            with service.open_store() as store:
                fill_database(store.database)
            for name, (path, repeat_count, max_s) in names.items():
                seconds = bench.time(
                    lambda path=path: service.http.get(f"/v1/{path}").raise_for_status(), repeat_count
                )
                yield ResultRow(name, seconds, max_value=max_s)


@contextmanager
def start_postgresql() -> Iterator[str]:
    """Start a temporary PostgreSQL server, and yield the URL of an empty database."""
    if not (initdb := next(Path("/usr/lib/postgresql").glob("*/bin/initdb"), None)):
        raise MissingRequirementError("needs PostgreSQL: apt-get install postgresql")
    with run_postgresql(initdb, initdb.with_name("postgres")) as new_url:
        yield new_url()


def fill_database(database: Database, count: int = LABEL_COUNT) -> None:
    """Insert ``count`` labels: six series per patient, three per study. Copies reuse the template's JSON."""
    rng = random.Random(0)
    labels = [_sample_label(rng) for _ in range(TEMPLATE_COUNT)]
    series, facet_groups, entries, over_ranging = [], [], [], []
    for id, label in enumerate(labels, 1):
        facet_group, entry = build_index_rows(id, label)
        series.append({"id": id, "series_uid": f"1.3.{id}", "label": label})
        entries.append(entry | {"kind_id": id})
        over_ranging.append({"series_id": id, "lengths": format_over_ranging(label)})
        facet_group |= {"most_id": count}
        facet_groups += [
            facet_group
            | {
                "id": id + TEMPLATE_COUNT * n,
                "descriptions": facet_group["descriptions"].replace("\n", f" {n}.\n"),
            }
            for n in range(min(DESCRIPTIONS_PER_TEMPLATE, count // TEMPLATE_COUNT))
        ]
    copies_cte = f"""WITH RECURSIVE copies(step) AS (
        SELECT {TEMPLATE_COUNT} UNION ALL SELECT step + {TEMPLATE_COUNT} FROM copies
        WHERE step + {TEMPLATE_COUNT} < {count})"""
    copied_columns = "images, field_of_view_mm, low, high, vertebrae, whole_vertebrae, centres"
    with database.write_session() as session:
        connection = session.connection()
        if connection.dialect.name == "sqlite":
            connection.execute(text("PRAGMA cache_size = -400000"))
        connection.execute(insert(SeriesLabel).values(source="pull", labelled_at=0), series)
        connection.execute(insert(FacetGroup), facet_groups)
        connection.execute(insert(SearchEntry), entries)
        connection.execute(insert(OverRanging), over_ranging)
        for statement in (
            f"""INSERT INTO series (id, series_uid, study_uid, source, labelled_at, label) {copies_cte}
            SELECT id + step, '1.3.' || (id + step), '1.2.' || ((id + step) / 3), source, labelled_at, label
            FROM copies CROSS JOIN series""",
            f"""INSERT INTO entries (series_id, kind_id, date, labelled_at, study_key, {copied_columns}) {copies_cte}
            SELECT series_id + step, kind_id + step % {TEMPLATE_COUNT * DESCRIPTIONS_PER_TEMPLATE},
                date + (series_id + step) / {SERIES_PER_DAY}, labelled_at + step,
                (series_id + step) / 3 * 9000000000001, {copied_columns}
            FROM copies CROSS JOIN entries""",
            f"""INSERT INTO over_ranging {copies_cte}
            SELECT series_id + step, lengths FROM copies CROSS JOIN over_ranging""",
            """INSERT INTO identities (series_id, patient_id, folded_id, accession, folded_accession)
            SELECT series_id, 'P' || (series_id / 6), 'p' || (series_id / 6),
                'A' || (series_id / 3), 'a' || (series_id / 3) FROM entries""",
        ):
            connection.execute(text(statement))
    if database.engine.dialect.name == "postgresql":  # Autovacuum would do this.
        with database.engine.connect().execution_options(isolation_level="AUTOCOMMIT") as connection:
            connection.execute(text("VACUUM ANALYZE"))


def _sample_label(rng: random.Random) -> Label:
    """Sample a typical protocol. One in 20 has a random BodyPartExamined, and one in 30 is uncertain."""
    term, other = rng.choices(list(PROTOCOLS), k=2)
    bottom, top = (TRUNK_MM * rng.gauss(end, 0.03) for end in PROTOCOLS[term])
    stated = BodyPart(stated=other if rng.random() < 0.05 else term)
    blank = Label(status="uncertain", z_mm=Range(bottom=bottom, top=top), body_part=stated)
    label = apply_correction(blank, Correction(landmarks={"symphysis_top": 0, "clavicle": TRUNK_MM}))
    thickness_mm = rng.choice([0.6, 1.0, 1.25, 3.0, 5.0])
    metadata = SeriesFacts(
        description=f"{term} protocol",
        study_description=f"CT {term}",
        date=FIRST_DAY,
        plane=rng.choice(["axial", "axial", "coronal", "sagittal"]),
        thickness_mm=thickness_mm,
        kernel=rng.choice(["Br40", "Bl57", "STANDARD"]),
        images=round((top - bottom) / thickness_mm),
        field_of_view_mm=rng.randrange(200, 500),
        modality="CT",
        station=f"CT{rng.randrange(12)}",
        protocol=f"{term} {rng.randrange(8)}",
    )
    changes = {"series": metadata, "labelled_at": datetime.datetime(2027, 1, 1), "corrected": False}
    if rng.random() < 1 / 30:
        changes |= {"status": "uncertain", "body_part": stated}
    return label.model_copy(update=changes)
