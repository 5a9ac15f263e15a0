"""The common Cartesian frame of nodes whose origins are WGS84 positions."""

from msgspec.structs import replace

from rtacoustic.config.geodesy import LocalFrame, Xyz
from rtacoustic.messages.status import Status
from rtacoustic.messages.where import Fix


class WorldFrame:
    """Triangulation uses the tangent plane at the first WGS84 origin that is received.

    Fixes use the one at the origin of the node whose name sorts first when the first fix is made,
    so they do not depend on the order in which the nodes connect.
    """

    def __init__(self) -> None:
        self._internal_frame: LocalFrame | None = None
        self._output_frame: LocalFrame | None = None
        self._first_node: tuple[str, Xyz] | None = None

    @property
    def origin_wgs84(self) -> Xyz | None:
        """The origin of the fixes' x and y, once there has been a fix."""
        return self._output_frame.origin_wgs84 if self._output_frame else None

    def convert_status(self, status: Status) -> Status:
        """Return `status` with `origin_m` in the internal frame; None if it cannot be converted."""
        if status.origin_wgs84 is None:
            return replace(status, origin_m=None) if self._internal_frame else status
        node = status.node, status.origin_wgs84
        self._first_node = min(self._first_node or node, node)
        self._internal_frame = self._internal_frame or LocalFrame(status.origin_wgs84)
        return replace(status, origin_m=self._internal_frame.convert_to_local_m(node[1]))

    def convert_fix(self, fix: Fix) -> None:
        """Set the latitude and longitude of `fix`, and move it to the output frame."""
        if not (self._internal_frame and self._first_node):
            return
        self._output_frame = self._output_frame or LocalFrame(self._first_node[1])
        point_wgs84 = self._internal_frame.convert_to_wgs84(fix.x_m, fix.y_m, fix.z_m or 0.0)
        fix.latitude_deg, fix.longitude_deg, _ = point_wgs84
        fix.x_m, fix.y_m, z_m = self._output_frame.convert_to_local_m(point_wgs84)
        fix.z_m = None if fix.z_m is None else z_m
