// Builds URLs and navigates. Every URL includes the account that an admin has selected, so links can be shared.

export const query = (name) => new URLSearchParams(location.search).get(name);

export function href(path, parameters = {}) {
  const entries = Object.entries({ account: query("account"), ...parameters }).filter(([, value]) => value);
  return `/ui${path}${entries.length ? `?${new URLSearchParams(entries)}` : ""}`;
}

/** Returns the current URL with some query parameters changed. */
export const currentUrlWith = (changes) =>
  href(location.pathname.slice("/ui".length), {
    ...Object.fromEntries(new URLSearchParams(location.search)),
    ...changes,
  });

export function navigate(url) {
  history.pushState(null, "", url);
  dispatchEvent(new PopStateEvent("popstate"));
}

/** Calls `show` whenever the URL changes, and makes the console's links navigate without a page load. */
export function onNavigation(show) {
  addEventListener("popstate", show);
  addEventListener("click", (event) => {
    const link = event.target.closest("a[href^='/ui/']:not([download])");
    if (!link || event.ctrlKey || event.metaKey || event.shiftKey || event.altKey) return;
    event.preventDefault();
    navigate(link.href);
  });
}
