// Hit testing. A disc is a point as drawn: { index, x, y, radius } in CSS pixels, and its depth.

const POINT_TOLERANCE_PIXELS = 12;
const MARKER_TOLERANCE_PIXELS = 2;
const SAMPLE_OFFSETS = [-0.6, 0, 0.6]; // in marker radii

const getEdgeDistance = (disc, x, y) => Math.hypot(disc.x - x, disc.y - y) - disc.radius;

function isVisible(marker, points, x, y) {
  const occluders = points.filter(
    (point) =>
      point.depth < marker.depth && getEdgeDistance(point, marker.x, marker.y) < marker.radius,
  );
  const samples = SAMPLE_OFFSETS.flatMap((dx) =>
    SAMPLE_OFFSETS.map((dy) => [marker.x + dx * marker.radius, marker.y + dy * marker.radius]),
  );
  if (getEdgeDistance(marker, x, y) <= 0) samples.push([x, y]);
  return samples.some((sample) => occluders.every((point) => getEdgeDistance(point, ...sample) > 0));
}

// The marker under the cursor that is at least partly visible; the nearest, if several are.
export function findMarker(markers, points, x, y) {
  return markers
    .filter((marker) => getEdgeDistance(marker, x, y) <= MARKER_TOLERANCE_PIXELS)
    .sort((a, b) => getEdgeDistance(a, x, y) - getEdgeDistance(b, x, y))
    .find((marker) => isVisible(marker, points, x, y));
}

// The front point among those under the cursor, or else the nearest one within the tolerance.
export function findPoint(points, x, y) {
  const getDistance = (point) => Math.max(0, getEdgeDistance(point, x, y));
  return points
    .filter((point) => getDistance(point) <= POINT_TOLERANCE_PIXELS)
    .sort((a, b) => getDistance(a) - getDistance(b) || a.depth - b.depth)[0];
}
