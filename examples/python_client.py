"""Submit reviews from Python, and print their results.

The client reads SCORELINE_DATABASE_URL and SCORELINE_BROKER_URL. If neither is set, it scores locally and writes to
scoreline.db.
"""

import scoreline

reviews = [
    {"id": "r-1", "text": "Boils fast and looks great. I love it.", "metadata": {"product": "kettle"}},
    {"id": "r-2", "text": "The lid broke after a week. A waste of money."},
]
with scoreline.Client() as client:
    job = client.submit(reviews, source="shop")
    job.wait(timeout=60)
    for result in job.results():
        print(result.review_id, result.label or result.reason)
