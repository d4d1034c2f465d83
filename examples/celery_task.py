"""Send reviews from your own Celery app. Requires `celery[redis]`, but not scoreline."""

import os

from celery import Celery
from kombu import Queue

app = Celery("shop", broker=os.environ.get("SCORELINE_BROKER_URL", "redis://127.0.0.1:6379/0"))

reviews = [
    {"id": "r-1", "text": "Boils fast and looks great. I love it.", "metadata": {"product": "kettle"}},
    {"id": "r-2", "text": "The lid broke after a week. A waste of money."},
]
# Given only the queue's name, Celery 5.6 adds it to the queues that this app's own workers consume.
task = app.send_task("scoreline.score", kwargs={"reviews": reviews, "source": "shop"}, queue=Queue("scoreline"))
print(f"The job's key in scoreline_jobs will be {task.id}.")
