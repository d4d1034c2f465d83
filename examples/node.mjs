// Submit reviews to `scoreline serve`, and page through their results. Needs Node.js 26, and no packages.
const url = process.env.SCORELINE_API_URL ?? "http://127.0.0.1:8000";
const headers = { Authorization: `Bearer ${process.env.SCORELINE_API_TOKEN ?? ""}` };

async function sendRequest(path, body) {
  const response = await fetch(url + path, { method: body ? "POST" : "GET", headers, body: JSON.stringify(body) });
  const responseBody = await response.json();
  if (!response.ok) throw new Error(`${response.status}: ${responseBody.detail}`);
  return responseBody;
}

const job = await sendRequest("/v1/jobs", {
  source: "shop",
  reviews: [
    { id: "r-1", text: "Boils fast and looks great. I love it.", metadata: { product: "kettle" } },
    { id: "r-2", text: "The lid broke after a week. A waste of money." },
  ],
});

let nextPath = `/v1/jobs/${job.id}/results?wait=60`;
while (nextPath) {
  const page = await sendRequest(nextPath);
  for (const result of page.results) console.log(result.review_id, result.label ?? result.reason);
  nextPath = page.next;
}
