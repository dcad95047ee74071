"""Holds the tables of the shared job store, as the migrations that make them."""

# Append only: each entry has shipped, and users' databases stand at every one of these versions. Servers of the last
# release go on using the tables during a rollout, so an entry may add to them, but must not change what is there.
MIGRATIONS = (
    """
    CREATE TABLE stagepipe_jobs (
        id text COLLATE "C" PRIMARY KEY,
        model text NOT NULL,
        tenant text NOT NULL,
        idempotency_key text,
        request_digest text,
        ended_at float8,
        has_failed boolean NOT NULL DEFAULT false,
        bytes bigint NOT NULL DEFAULT 0,
        checksum bigint,
        record bytea NOT NULL
    );
    CREATE INDEX ON stagepipe_jobs (tenant, id);
    CREATE INDEX ON stagepipe_jobs (model, id);
    CREATE INDEX ON stagepipe_jobs (id) WHERE has_failed;
    CREATE INDEX ON stagepipe_jobs (model, ended_at) WHERE ended_at IS NOT NULL;
    CREATE UNIQUE INDEX ON stagepipe_jobs (model, idempotency_key) WHERE idempotency_key IS NOT NULL;

    -- It has a row for each unfinished job and no other, so that adoption costs the same however many have ended.
    CREATE TABLE stagepipe_leases (
        id text COLLATE "C" PRIMARY KEY,
        model text NOT NULL,
        weights text NOT NULL,
        server text,
        number integer NOT NULL,
        since timestamptz NOT NULL DEFAULT now(),
        has_begun boolean NOT NULL DEFAULT false
    );
    CREATE TABLE stagepipe_servers (
        name text PRIMARY KEY,
        model text NOT NULL,
        version text NOT NULL,
        weights text,
        ready boolean NOT NULL,
        draining boolean NOT NULL,
        seen_at timestamptz NOT NULL,
        lapses_at timestamptz NOT NULL
    );

    CREATE TABLE stagepipe_trash (file text PRIMARY KEY, model text NOT NULL);
    CREATE TABLE stagepipe_sizes (model text PRIMARY KEY, bytes bigint NOT NULL);
    CREATE FUNCTION stagepipe_count_bytes() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
        IF coalesce(new.bytes, 0) != coalesce(old.bytes, 0) THEN
            INSERT INTO stagepipe_sizes AS sizes
            VALUES (coalesce(new.model, old.model), coalesce(new.bytes, 0) - coalesce(old.bytes, 0))
            ON CONFLICT (model) DO UPDATE SET bytes = sizes.bytes + excluded.bytes;
        END IF;
        RETURN NULL;
    END $$;
    CREATE TRIGGER count_bytes AFTER INSERT OR DELETE OR UPDATE OF bytes ON stagepipe_jobs
        FOR EACH ROW EXECUTE FUNCTION stagepipe_count_bytes();

    CREATE TABLE stagepipe_usage (
        model text NOT NULL, at float8 NOT NULL, tenant text NOT NULL, jobs bigint, frames bigint, device_seconds float8
    );
    CREATE INDEX ON stagepipe_usage (model, at);
    CREATE TABLE stagepipe_usage_totals (
        model text, tenant text, jobs bigint, frames bigint, device_seconds float8, PRIMARY KEY (model, tenant)
    );
    CREATE FUNCTION stagepipe_count_usage() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
        INSERT INTO stagepipe_usage_totals AS totals
        SELECT model, tenant, sum(jobs), sum(frames), sum(device_seconds) FROM added GROUP BY model, tenant
        ON CONFLICT (model, tenant) DO UPDATE SET
            jobs = totals.jobs + excluded.jobs,
            frames = totals.frames + excluded.frames,
            device_seconds = totals.device_seconds + excluded.device_seconds;
        RETURN NULL;
    END $$;
    CREATE TRIGGER count_usage AFTER INSERT ON stagepipe_usage REFERENCING NEW TABLE AS added
        FOR EACH STATEMENT EXECUTE FUNCTION stagepipe_count_usage();
    CREATE TABLE stagepipe_copied_usage (source text PRIMARY KEY, until float8 NOT NULL);

    CREATE TABLE stagepipe_webhooks (
        id text PRIMARY KEY,
        model text NOT NULL,
        tenant text NOT NULL,
        ended_at float8 NOT NULL,
        checksum bigint,
        record bytea NOT NULL,
        endpoint text NOT NULL,
        tries integer NOT NULL DEFAULT 0,
        due_at timestamptz NOT NULL DEFAULT now()
    );
    CREATE INDEX ON stagepipe_webhooks (model, endpoint, due_at);
    CREATE INDEX ON stagepipe_webhooks (ended_at)
    """,
    # With it set, an idle server leaves the job where it is, although its main work has not begun.
    "ALTER TABLE stagepipe_leases ADD is_pinned boolean NOT NULL DEFAULT false",
)
