#!/bin/sh
# Add reviews to the Redis stream, one entry per review. Any language's Redis client can do the same.
set -eu
url=${SCORELINE_BROKER_URL:-redis://127.0.0.1:6379/0}

redis-cli -e -u "$url" XADD scoreline:inbox '*' source shop id r-1 \
    text "Boils fast and looks great. I love it." metadata '{"product": "kettle"}'
redis-cli -e -u "$url" XADD scoreline:inbox '*' source shop id r-2 \
    text "The lid broke after a week. A waste of money."
