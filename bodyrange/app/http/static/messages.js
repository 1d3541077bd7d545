// End-user text for the service's errors. It is chosen by error code, never by a message's wording.

import { LEVELS, landmarkName, sentence } from "./words.js";

const BY_CODE = {
  bad_uid: "That is not a UID.",
  expired: "Its images are no longer kept. Upload them again to download them.",
  invalid_request: "A value in the address or the form is not valid.",
  job_not_found: "The service no longer has this job. Its series may be in the Archive.",
  method_not_allowed: "The service does not offer this.",
  not_found: "The service does not offer this.",
  series_not_found: "The archive holds no such series. It may have been deleted.",
  study_not_found: "The archive holds no labelled series of this study.",
  unauthorized: "This service needs a token. Choose Token at the top to give one.",
  unknown_part: "That is no part of the body that is known here. Choose one from the list.",
};
const INTERNAL_NAMES = Object.keys(LEVELS).filter((name) => name.includes("_"));
const LANDMARK = new RegExp(`\\b(?:${INTERNAL_NAMES.join("|")})\\b`, "g");

/** Return `text` with each landmark identifier replaced by the name that the editor shows. */
export function plain(text) {
  const toDisplayName = (name) => landmarkName(name).replace(/^[A-Z](?=[a-z])/, (first) => first.toLowerCase());
  return sentence((text ?? "").replace(LANDMARK, toDisplayName));
}

/** Return the end-user text for a problem document. */
export const problemText = (problem) => BY_CODE[problem.code] ?? plain(problem.detail);
