"""Record the lease owner, route definition and result of each delivery, and on-demand sends."""

import sqlalchemy as sa
from alembic import op

revision = "0015"
down_revision = "0014"


def upgrade() -> None:
    for name in ("route_digest", "run_id", "trigger_study_uid", "lease_owner"):
        op.add_column("deliveries", sa.Column(name, sa.String()))
    op.add_column("deliveries", sa.Column("accepted_count", sa.Integer()))
    op.add_column("deliveries", sa.Column("accepted_at", sa.Double()))
    op.add_column(
        "deliveries", sa.Column("is_abandoned", sa.Boolean(), nullable=False, server_default=sa.false())
    )
    items = "FROM parcels WHERE parcels.delivery_id = deliveries.id"
    op.execute(f"""
        UPDATE deliveries SET
            trigger_study_uid = study_uid,
            accepted_count = nullif((SELECT count(accepted_at) {items}), 0),
            accepted_at = (SELECT max(accepted_at) {items}),
            is_abandoned = EXISTS (SELECT 1 {items} AND state = 'given_up')
        WHERE route <> ''
    """)
    for name in ("run_id", "trigger_study_uid"):
        op.create_index(f"ix_deliveries_{name}", "deliveries", [name])

    op.add_column("arrivals", sa.Column("first_received_at", sa.Double(), nullable=False, server_default="0"))
    op.add_column("incidents", sa.Column("code", sa.String()))
    with op.batch_alter_table("route_offers") as table:
        table.alter_column("origin", existing_type=sa.String(), nullable=True)
        table.add_column(sa.Column("due_at", sa.Double(), nullable=False, server_default="0"))

    op.create_table(
        "send_runs",
        sa.Column("id", sa.String(), nullable=False),
        sa.Column("route", sa.String(), nullable=False),
        sa.Column("route_digest", sa.String(), nullable=False),
        sa.Column("filters", sa.JSON()),
        sa.Column("resend", sa.Boolean(), nullable=False),
        sa.Column("cursor", sa.Integer()),
        sa.Column("state", sa.String(), nullable=False),
        sa.Column("error", sa.String()),
        sa.Column("counts", sa.JSON(), nullable=False),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("id", name="pk_send_runs"),
    )
    op.create_index("ix_send_runs_state", "send_runs", ["state"])
