package nvml

import (
	"unsafe"

	"github.com/berth/berth/internal/driver"
)

// Memory is a device's memory in bytes.
type Memory struct {
	Total, Free int64
	Reserved    int64 // kept by the driver; 0 where it is too old to say
}

// Memory returns the figures that nvidia-smi shows.
func (d *Device) Memory() (Memory, error) {
	var m Memory
	err := d.ask(func(handle uintptr) error {
		v2 := memoryV2{version: memoryVersion}
		if d.lib.call("nvmlDeviceGetMemoryInfo_v2", handle, uintptr(unsafe.Pointer(&v2))) == nil {
			m = Memory{Total: int64(v2.total), Free: int64(v2.free), Reserved: int64(v2.reserved)}
			return nil
		}
		// On any error, since some drivers have the newer symbol and fail it.
		var v1 memoryV1
		err := d.lib.call("nvmlDeviceGetMemoryInfo", handle, uintptr(unsafe.Pointer(&v1)))
		m = Memory{Total: int64(v1.total), Free: int64(v1.free)}
		return err
	})
	return m, err
}

// Sense reads the gauges. A slice shows its card's heat and power, and no load.
func (d *Device) Sense() driver.Readings {
	r := driver.Readings{Load: -1, Celsius: -1, Watts: -1, WattsLimit: -1}
	card := d
	if d.Card != nil {
		card = d.Card
	}
	_ = card.ask(func(handle uintptr) error { // on a failure every figure stays unknown
		var busy utilization
		if d == card && d.lib.call("nvmlDeviceGetUtilizationRates", handle, uintptr(unsafe.Pointer(&busy))) == nil {
			r.Load = float64(busy.gpu)
		}
		if celsius, err := d.lib.temperature(handle); err == nil {
			r.Celsius = float64(celsius)
		}
		var milliwatts uint32
		if d.lib.call("nvmlDeviceGetPowerUsage", handle, uintptr(unsafe.Pointer(&milliwatts))) == nil {
			r.Watts = float64(milliwatts) / 1000
		}
		if d.lib.call("nvmlDeviceGetEnforcedPowerLimit", handle, uintptr(unsafe.Pointer(&milliwatts))) == nil {
			r.WattsLimit = float64(milliwatts) / 1000
		}
		return nil
	})
	return r
}

// temperature tries the current call, then the deprecated one. l.mu must be held.
func (l *Library) temperature(handle uintptr) (celsius int32, err error) {
	heat := temperature{version: temperatureVersion, sensorType: temperatureGPU}
	if l.call("nvmlDeviceGetTemperatureV", handle, uintptr(unsafe.Pointer(&heat))) == nil {
		return heat.temperature, nil
	}
	err = l.call("nvmlDeviceGetTemperature", handle, temperatureGPU, uintptr(unsafe.Pointer(&celsius)))
	return celsius, err
}
