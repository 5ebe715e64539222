// On Node, the `cause` of a failed `fetch` has a `code`, by which clients decide to retry. Deno's has only a message.

import { getSystemErrorName } from "node:util";

const CODE_PATTERNS: [RegExp, string][] = [
  [/dns error.*Temporary failure/, "EAI_AGAIN"],
  [/dns error: failed to lookup/, "ENOTFOUND"],
  [/dns error.* may not /, "EACCES"],
  [/connection closed before message completed/, "UND_ERR_SOCKET"],
  [/certificate.*UnknownIssuer/, "UNABLE_TO_VERIFY_LEAF_SIGNATURE"],
  [/certificate.*expired/i, "CERT_HAS_EXPIRED"],
  [/certificate.*not valid for name/, "ERR_TLS_CERT_ALTNAME_INVALID"],
];

/** Throws `thrown`, after giving its cause a `code` if it is a network error of `fetch`. */
export function rethrowWithCode(thrown: unknown): never {
  const cause = thrown instanceof TypeError && thrown.message === "fetch failed" ? thrown.cause : undefined;
  if (cause instanceof Error && !("code" in cause)) {
    const errno = -Number(/\(os error (\d+)\)$/.exec(cause.message)?.[1]);
    const code = CODE_PATTERNS.find(([pattern]) => pattern.test(cause.message))?.[1];
    if (code !== undefined) Object.assign(cause, { code });
    else if (errno < 0) Object.assign(cause, { code: getSystemErrorName(errno), errno });
  }
  throw thrown;
}
