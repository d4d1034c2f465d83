#!/bin/sh
# Submit reviews to `scoreline serve`, and print their results once they are scored.
set -eu
url=${SCORELINE_API_URL:-http://127.0.0.1:8000}

send_request() {
    curl --silent --show-error --fail-with-body --header "Authorization: Bearer ${SCORELINE_API_TOKEN:-}" "$@"
}

response=$(send_request "$url/v1/jobs" --data '{"source": "shop", "reviews": [
    {"id": "r-1", "text": "Boils fast and looks great. I love it.", "metadata": {"product": "kettle"}},
    {"id": "r-2", "text": "The lid broke after a week. A waste of money."}
]}') || { echo "$response" >&2; exit 1; }
job_id=$(echo "$response" | sed 's/.*"id":\([0-9]*\).*/\1/')  # or: jq .id

send_request "$url/v1/jobs/$job_id/results?wait=60"
echo
