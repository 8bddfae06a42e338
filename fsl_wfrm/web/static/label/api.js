// Requests. The page's own address holds the token, so relative addresses carry it.

/** The process has stopped, or has been started again with a new token. */
export class Disconnected extends Error {}

export async function request(path, options) {
  let response;
  try {
    response = await fetch(path, options);
  } catch {
    throw new Disconnected("There is no connection.");
  }
  if (response.status === 403) throw new Disconnected("This address is no longer valid.");
  if (response.ok) return response;
  const { detail } = await response.json().catch(() => ({}));
  throw new Error(typeof detail === "string" ? detail : "That failed. The terminal may say why.");
}

export async function get(path, query = {}) {
  const given = Object.entries(query).filter(([, value]) => value != null);
  return (await request(`${path}?${new URLSearchParams(given)}`)).json();
}

export async function post(path, body) {
  const headers = { "Content-Type": "application/json" };
  return (await request(path, { method: "POST", headers, body: JSON.stringify(body) })).json();
}
