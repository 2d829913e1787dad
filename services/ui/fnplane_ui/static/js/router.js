// Addresses. The account that an admin has switched to is part of each, so links can be shared.

export const query = (name) => new URLSearchParams(location.search).get(name);

export function href(path, parameters = {}) {
  const given = Object.entries({ account: query("account"), ...parameters }).filter(([, value]) => value);
  return `/ui${path}${given.length ? `?${new URLSearchParams(given)}` : ""}`;
}

/** This page, with some parameters changed. */
export const here = (changes) =>
  href(location.pathname.slice("/ui".length), {
    ...Object.fromEntries(new URLSearchParams(location.search)),
    ...changes,
  });

export function go(address) {
  history.pushState(null, "", address);
  dispatchEvent(new PopStateEvent("popstate"));
}

/** Call `show` for each change of address, which links make without loading the document again. */
export function onNavigation(show) {
  addEventListener("popstate", show);
  addEventListener("click", (event) => {
    const link = event.target.closest("a[href^='/ui/']:not([download])");
    if (!link || event.ctrlKey || event.metaKey || event.shiftKey || event.altKey) return;
    event.preventDefault();
    go(link.href);
  });
}
