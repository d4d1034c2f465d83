"""The public views. They hold no data, so each upgrade replaces them instead of migrating them."""

import sqlalchemy as sa

from scoreline_schema.sql_time import Epoch, Now, UtcDateTime

jobs = sa.table(
    "scoreline_jobs",
    *map(sa.column, ("id", "key", "source", "model_id", "model_name", "state", "priority")),
    *map(sa.column, ("submitted", "scored", "rejected", "pending", "cancelled", "forgotten")),
    sa.column("created_at", UtcDateTime),
    sa.column("finished_at", UtcDateTime),
    sa.column("shadow", sa.Boolean),
)

results = sa.table(
    "scoreline_results",
    *map(sa.column, ("job_id", "position", "source", "review_id", "model_id", "label", "probability", "p_positive")),
    *map(sa.column, ("probabilities", "reason", "detail", "metadata", "text")),
    sa.column("truncated", sa.Boolean),
)

backlog = sa.table("scoreline_backlog", *map(sa.column, ("batches", "reviews", "oldest_seconds")))


def create_views(connection: sa.Connection) -> None:
    for name, query in _build_view_queries(connection.dialect).items():
        if connection.dialect.name == "postgresql":  # replacing preserves grants and dependent views
            connection.exec_driver_sql(f"CREATE OR REPLACE VIEW {name} AS {query}")
        else:
            connection.exec_driver_sql(f"DROP VIEW IF EXISTS {name}")
            connection.exec_driver_sql(f"CREATE VIEW {name} AS {query}")


def _build_source_sql(job_alias: str) -> str:
    """Return an expression for a job's source, which defaults to `job:ID`."""
    return f"CASE WHEN {job_alias}.source = '' THEN 'job:' || {job_alias}.id ELSE {job_alias}.source END"


def _build_version_order_sql(alias: str) -> str:
    """Return a row value that sorts the outcomes of one review by version, then by submission order."""
    return f"({alias}.version IS NOT NULL, coalesce({alias}.version, 0), {alias}.accepted, {alias}.position)"


def _build_outcomes_from_clause(dialect: sa.Dialect, alias: str) -> str:
    """On PostgreSQL, join the segments, so that a lookup by review id probes the index once per segment."""
    segment_join = f" JOIN scoreline_segments {alias}s ON {alias}s.id = {alias}.segment"
    return f"scoreline_outcomes {alias}{segment_join if dialect.name == 'postgresql' else ''}"


def build_superseded_condition(dialect: sa.Dialect, candidate_filter: str = "true") -> str:
    """Return a condition that is true if outcome `o` of job `j` has a later version `n` matching `candidate_filter`."""
    same_source = f"{_build_source_sql('nj')} = {_build_source_sql('j')}"
    is_later = f"{_build_version_order_sql('n')} > {_build_version_order_sql('o')}"
    return f"""EXISTS (
        SELECT 1 FROM {_build_outcomes_from_clause(dialect, "n")} JOIN scoreline_submissions nj ON nj.id = n.job_id
        WHERE n.review_id = o.review_id {"AND n.segment = o.segment" if dialect.name == "sqlite" else ""}
          AND {candidate_filter} AND {same_source} AND NOT nj.shadow AND {is_later})"""


def _build_view_queries(dialect: sa.Dialect) -> dict[str, str]:
    if dialect.name == "postgresql":
        first_label, second_label = "(m.labels ->> 0)", "(m.labels ->> 1)"
        object_function = "jsonb_build_object"
        stored_p_positive = "(o.probabilities -> 'positive')::float8"
    else:
        first_label, second_label = "json_extract(m.labels, '$[0]')", "json_extract(m.labels, '$[1]')"
        object_function = "json_object"
        stored_p_positive = "json_extract(o.probabilities, '$.positive')"

    def build_probability_sql(label: str) -> str:
        return f"CASE WHEN o.label = {label} THEN o.probability ELSE 1 - o.probability END"

    binary_entries = ", ".join(f"{label}, {build_probability_sql(label)}" for label in (first_label, second_label))
    binary_p_positive = build_probability_sql("'positive'")
    review_columns = f"o.job_id, o.position, {_build_source_sql('j')} AS source, o.review_id"
    score_columns = f"""{review_columns}, j.model_id, m.name AS model_name, o.label, o.probability,
        CASE WHEN o.probabilities IS NOT NULL THEN {stored_p_positive}
             WHEN 'positive' IN ({first_label}, {second_label}) THEN {binary_p_positive} END AS p_positive,
        CASE WHEN o.reason IS NULL
             THEN coalesce(o.probabilities, {object_function}({binary_entries}))
             END AS probabilities,
        coalesce(o.truncated, false) AS truncated, o.metadata, o.text, o.scored_at, o.version"""
    rejection_columns = "o.reason, o.detail, j.model_id, o.metadata, o.text, o.scored_at AS rejected_at, o.version"
    from_clause = f"""{_build_outcomes_from_clause(dialect, "o")}
        JOIN scoreline_submissions j ON j.id = o.job_id
        JOIN scoreline_models m ON m.id = j.model_id"""
    scores_query = f"SELECT {score_columns} FROM {from_clause} WHERE o.reason IS NULL"
    oldest_age = (Epoch(Now()) - Epoch(sa.literal_column("min(created_at)"))).compile(dialect=dialect)

    return {
        "scoreline_results": f"SELECT {score_columns}, o.reason, o.detail FROM {from_clause}",
        "scoreline_scores": scores_query,
        "scoreline_rejections": f"""
            SELECT {review_columns}, {rejection_columns}
            FROM {from_clause} WHERE o.reason IS NOT NULL""",
        "scoreline_latest": f"{scores_query} AND NOT j.shadow AND NOT {build_superseded_condition(dialect)}",
        "scoreline_jobs": f"""
            SELECT j.id, j.key, {_build_source_sql("j")} AS source, j.model_id, m.name AS model_name,
                CASE WHEN j.cancelled_at IS NOT NULL THEN 'cancelled'
                     WHEN j.finished_at IS NOT NULL THEN 'done'
                     WHEN j.uploading_until IS NULL THEN 'running'
                     WHEN j.feed OR j.uploading_until > {Now().compile(dialect=dialect)} THEN 'receiving'
                     ELSE 'incomplete' END AS state,
                j.submitted, j.scored, j.rejected,
                j.submitted - j.scored - j.rejected - j.cancelled - j.forgotten AS pending,
                j.cancelled, j.forgotten, j.created_at, j.finished_at, j.priority, j.shadow
            FROM scoreline_submissions j JOIN scoreline_models m ON m.id = j.model_id""",
        "scoreline_backlog": f"""
            SELECT count(*) AS batches, coalesce(sum(size), 0) AS reviews, coalesce({oldest_age}, 0) AS oldest_seconds
            FROM scoreline_batches WHERE state = 'open'""",
    }
